"""How soon the playground falls silent when the caller talks over a reply.

It serves the default pipeline, and holds one call in the real page, in headless Chromium. Each clip
of the folder is spoken over the reply to the clip before. The clips enter as the microphone's
stream, so a device's own delay and the echo canceller's are not in the times.

Run it with nothing else running. It takes the length of the clips, and three seconds for each.
Flags that it does not know go to `serve`.
"""

import argparse
import base64
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from service import serve

from omni_runtime.media import load_audio

RATE = 16000
LEAD_IN_S = 0.1
PLAYED_BEFORE_S = (0.1, 0.4, 1.0)  # In turn. At the first, the reply is mostly still being made.
TARGET_MS = 300
# Left alone, the small model's replies are often over before the caller begins.
LONG_REPLIES = "--set=stage_0_default_sampling_params={min_tokens: 40, max_tokens: 60}"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# A microphone that says what it is given, and a note of what the page receives and plays.
CALLER = """
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const [sounding, notes] = [new Set(), []];
const note = (type, later = 0) =>
  notes.push({ type, time: performance.now() + later, sounds: sounding.size });
const STARTED = "input_audio_buffer.speech_started";
let room, microphone;
navigator.mediaDevices.getUserMedia = async () => {
  room = new AudioContext();
  microphone = new MediaStreamAudioDestinationNode(room);
  const stillness = new ConstantSourceNode(room, { offset: 0 });
  stillness.connect(microphone);
  stillness.start();
  return microphone.stream;
};
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    this.addEventListener("message", ({ data }) => note(JSON.parse(data).type));
  }
};
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  start.call(this, when);
  sounding.add(this);
  this.addEventListener("ended", () => sounding.delete(this));
};
AudioBufferSourceNode.prototype.stop = function () {
  stop.call(this);
  sounding.delete(this);
  const { baseLatency, outputLatency } = this.context;
  if (!sounding.size) note("silent", 1000 * (baseLatency + outputLatency));
};

window.say = async ({ samples, rate, leadIn, overReplyAfter }) => {
  const floats = new Float32Array(Uint8Array.from(atob(samples), (c) => c.charCodeAt(0)).buffer);
  const source = new AudioBufferSourceNode(room);
  source.buffer = room.createBuffer(1, floats.length, rate);
  source.buffer.copyToChannel(floats, 0);
  source.connect(microphone);
  if (overReplyAfter !== null) {
    for (let tries = 0; !sounding.size && tries < 1000; tries++) await sleep(10);
    await sleep(1000 * (overReplyAfter - leadIn));
  }
  start.call(source);
  const firstWord = performance.now() + 1000 * leadIn;
  await new Promise((resolve) => (source.onended = resolve));
  const first = (type) => notes.find((each) => each.type === type && each.time > firstWord);
  const after = (type) => first(type) && first(type).time - firstWord;
  const progress = ({ type, time }) => time < firstWord && /^response.(created|done)$/.test(type);
  return {
    started: after(STARTED),
    silent: first(STARTED)?.sounds ? after("silent") : null,
    wasBeingMade: notes.findLast(progress)?.type === "response.created",
  };
};
"""


def from_first_word(path: Path) -> np.ndarray:
    """By level alone, so that no detector is asked: the foot of the first rise to a loud sound.

    A breath or the room's noise before it does not count.
    """
    samples = load_audio(path).resampled(RATE)
    step, lead = RATE // 100, round(LEAD_IN_S * RATE)
    levels = samples[: len(samples) // step * step].reshape(-1, step).std(axis=1)
    noise, loud = np.percentile(levels, (10, 95))
    first = int(np.argmax(levels > 0.4 * loud))
    while first and levels[max(first - 3, 0) : first].max() > max(0.1 * loud, 2 * noise):
        first -= 1
    return np.pad(samples, (lead, 0))[first * step :]


def say(page: Page, samples: np.ndarray, over_reply_after_s: float | None) -> dict[str, float]:
    """Returns when the clip has ended, with the milliseconds from its first word."""
    clip = {"samples": base64.b64encode(samples.astype("<f4").tobytes()).decode(), "rate": RATE}
    times = {"leadIn": LEAD_IN_S, "overReplyAfter": over_reply_after_s}
    return page.evaluate("(given) => say(given)", clip | times)


@contextmanager
def playground(url: str) -> Iterator[Page]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=FLAGS).new_page()
        page.add_init_script(CALLER)
        page.goto(url)
        page.locator(".stage[title=hearing]", has_text="idle").wait_for(timeout=120_000)
        yield page


def report(trials: list[dict[str, float]]) -> None:
    # A reply that ran out by itself before `speech_started` was not silenced, and has no such time.
    groups = {
        "Being made and played": [trial for trial in trials if trial["wasBeingMade"]],
        "Only being played": [trial for trial in trials if not trial["wasBeingMade"]],
        "All": trials,
    }
    print("| The reply was | To | Times | Median, ms | 90th percentile | Longest |")
    print("|---|---|---|---|---|---|")
    for group, own in groups.items():
        for key, name in (("started", "`speech_started`"), ("silent", "silence")):
            if times := [trial[key] for trial in own if trial[key] is not None]:
                figures = " | ".join(f"{ms:.0f}" for ms in np.percentile(times, (50, 90, 100)))
                print(f"| {group} | {name} | {len(times)} of {len(own)} | {figures} |")
    print(f"The target is a median of at most {TARGET_MS} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .flac or .wav clips, a sentence in each")
    parser.add_argument("--clips", type=int, help="take only so many, the shortest first")
    args, serve_flags = parser.parse_known_args()
    paths = sorted(path for path in args.folder.iterdir() if path.suffix in (".flac", ".wav"))
    clips = sorted(map(from_first_word, paths), key=len)[: args.clips]
    if not clips:
        parser.error(f"{args.folder} has no clips")
    with serve("vlm_voice", LONG_REPLIES, *serve_flags) as server, playground(server.url) as page:
        page.get_by_label("System prompt").fill("Answer in several sentences.")
        page.get_by_role("button", name="Call").click()
        page.get_by_text("Listening").wait_for()
        say(page, clips[-1], None)
        waits = np.resize(PLAYED_BEFORE_S, len(clips)).tolist()
        trials = [say(page, clip, wait) for clip, wait in zip(clips, waits, strict=True)]
    report(trials)


if __name__ == "__main__":
    main()
