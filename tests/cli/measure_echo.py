"""How often `talk` interrupts itself in simulated rooms, and how often the caller gets through.

A call has a room of its own and five replies in Piper's voice. The caller waits for the first two
to end, and speaks over the others. A reply stops as in a call.
It is not among the benchmarks, as they keep to the public interface.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soxr

from omni_runtime import Omni
from omni_runtime.calls.listening.ears import Ears
from omni_runtime.calls.listening.turn_taking import Signal, TurnTaker
from omni_runtime.calls.settings import TurnDetection
from omni_runtime.cli.talk.echo import BLOCK, EchoCanceller
from omni_runtime.cli.talk.player import Player
from omni_runtime.media import Audio
from omni_runtime.media import voice_activity as vad

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("tests/support", "benchmarks")]
from barge_in import LEAD_IN_S, from_first_word
from room import RATE, SPEECH_LEVEL, Room

Clean = Callable[[np.ndarray, np.ndarray], np.ndarray]
REPLIES = [
    "The weather today is mostly sunny, with a light breeze from the west. "
    "In the evening it may rain, so take an umbrella.",
    "A train leaves the station every twenty minutes. "
    "The journey takes about an hour, and you can buy a ticket on board.",
    "To make bread, mix flour, water, salt and yeast. "
    "Let the dough rest overnight, and then bake it in a hot oven.",
    "Yes, of course. Paris is the capital of France. "
    "It lies on the Seine, and about two million people live there.",
    "I am not sure about that. Could you tell me a little more? "
    "Then I will try to give you a better answer.",
]
CALLER_BEGINS_S = (None, None, 0.5, 1.5, 3.0)
IN_TIME_S, BETWEEN_REPLIES_S = 1.5, 1.0
CHANGING = "Volume and reflections change in each reply"
CHANGES_AT = 125 * BLOCK  # 2 s.
ROOMS: dict[str, dict[str, float]] = {
    "Echo as loud as the caller": {},
    "Echo 10 dB louder, speakers driven twice as hard": {"echo_db": 10, "drive": 4},
    "300 ms of delay, 0.6 s of reverberation": {"delay_s": 0.3, "reverb_s": 0.6},
    "Clocks 100 ppm apart": {"drift": 1e-4},
    "Noise 20 dB under the caller": {"noise_db": -20},
    CHANGING: {},
    "Headphones": {"echo_db": -60},
}
WAYS: dict[str, Callable[[], Clean]] = {
    "ignore": lambda: lambda heard, played: heard,
    "cancel": lambda: EchoCanceller().clean,
}


class Listener:
    """Tells when a call would say `speech_started`, if every doubtful sound had words."""

    def __init__(self, detector: vad.VoiceDetector) -> None:
        self._ears, self._taker = Ears(detector), TurnTaker(TurnDetection(type="server_vad"))

    def notices(self, samples: np.ndarray) -> bool:
        has_started = False
        for frame in self._ears.take(Audio(samples, RATE), 0):
            signal = self._taker.take(frame)
            if signal is Signal.PAUSED and self._taker.is_in_doubt:
                signal = self._taker.believe()
            elif signal is Signal.ENDED:
                self._taker.reset()
            has_started |= signal is Signal.STARTED
        return has_started


@dataclass
class Tally:
    replies: int = 0
    self_interrupted: int = 0
    spoken_over: int = 0
    stopped_after_s: list[float] = field(default_factory=list)


def hold_call(
    room: Room,
    changes: bool,
    clean: Clean,
    replies: list[np.ndarray],
    clips: Iterator[np.ndarray],
    tally: Tally,
) -> None:
    player, listener = Player(), Listener(vad.VoiceDetector())
    for turn, (reply, begins_s) in enumerate(zip(replies, CALLER_BEGINS_S, strict=True)):
        caller, first_word_s = np.zeros(len(reply)), np.inf
        if begins_s is not None:
            caller = np.pad(next(clips), (round((begins_s - LEAD_IN_S) * RATE), 0))
            first_word_s = begins_s
        caller = np.pad(caller, (0, round(BETWEEN_REPLIES_S * RATE) + BLOCK))
        player.add(turn, reply)
        stopped_s = np.inf
        for end in range(BLOCK, len(caller), BLOCK):
            if changes and end == CHANGES_AT:
                room.gain *= 0.5 if turn % 2 else 2
                room.rearrange()
            played = player.take(BLOCK)
            if listener.notices(clean(room.hear(played, caller[end - BLOCK : end]), played)):
                stopped_s = min(stopped_s, end / RATE)
                player.stop(turn)
        player.stop(turn)
        tally.replies += 1
        tally.self_interrupted += stopped_s < first_word_s
        tally.spoken_over += begins_s is not None
        if begins_s is not None and 0 <= stopped_s - begins_s <= IN_TIME_S:
            tally.stopped_after_s.append(stopped_s - begins_s)


def caller_clips(folder: Path) -> list[np.ndarray]:
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".flac", ".wav"))
    clips = [soxr.resample(from_first_word(path), vad.RATE, RATE)[: 2 * RATE] for path in paths]
    return [clip * SPEECH_LEVEL / clip.std() for clip in clips]


def measure(
    replies: list[np.ndarray], clips: list[np.ndarray], ways: dict[str, Callable[[], Clean]]
) -> None:
    print("| Room | `--echo` | Replies that stop themselves | Barge-ins that work | Median, ms |")
    print("|---|---|---|---|---|")
    for name, options in ROOMS.items():
        for way, make in ways.items():
            tally, unused = Tally(), iter(clips)
            for seed in range(len(clips) // 3):
                shift = seed % len(replies)
                own = replies[shift:] + replies[:shift]
                hold_call(Room(seed, **options), name == CHANGING, make(), own, unused, tally)
            times = tally.stopped_after_s
            median = f"{1000 * np.median(times):.0f}" if times else "-"
            print(
                f"| {name} | `{way}` | {tally.self_interrupted} of {tally.replies} "
                f"| {len(times)} of {tally.spoken_over} | {median} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .flac or .wav clips, three for each call")
    clips = caller_clips(parser.parse_args().folder)
    with Omni(deploy_config="vlm_voice", executor="inline") as omni:
        spoken = omni.generate([{"speak": text} for text in REPLIES])
    measure([np.asarray(item.audio) for item in spoken], clips, WAYS)


if __name__ == "__main__":
    main()
