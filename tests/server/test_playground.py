"""The playground in headless Chromium, against a real server."""

import base64
import io
import shutil
import time
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from client_calls import clip
from helpers import TOY, chat, live_counts, wait_until
from playwright.sync_api import expect, sync_playwright
from server_stages import hearing_engine, parrot_engine
from serving import serving
from toy_ears import Ears
from toy_stages import Writer, expected_audio

from omni_runtime import AsyncOmni, InputError
from omni_runtime.samples import sample_image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
# Notes each piece of sound that the page schedules or stops, what it records, and each device.
SPY = """
window.scheduled = [];
window.tracks = [];
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  const [rate, samples] = [this.context.sampleRate, this.buffer.getChannelData(0)];
  scheduled.push((this.note = { at: when * rate, now: this.context.currentTime * rate, samples }));
  this.addEventListener("ended", () => (this.note.ended = true));
  start.call(this, when);
};
AudioBufferSourceNode.prototype.stop = function () {
  this.note.stopped = true;
  stop.call(this);
};
const record = MediaRecorder.prototype.start;
MediaRecorder.prototype.start = function () {
  window.recordedBytes = 0;
  this.addEventListener("dataavailable", ({ data }) => (recordedBytes += data.size));
  record.call(this, 100);
};
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await open(wanted);
  tracks.push(...stream.getTracks());
  return stream;
};
"""
# What the page would get from the user's file manager or clipboard.
HAND_OVER = """([event, name, type]) => {
  const data = new DataTransfer();
  data.items.add(new File(["not media"], name, { type }));
  const options = { bubbles: true, dataTransfer: data, clipboardData: data };
  document.body.dispatchEvent(new (event == "drop" ? DragEvent : ClipboardEvent)(event, options));
}"""
RECORDING_MS = 1000
MARKUP = "<img src=/x onerror=alert(1)><b>bold</b>&amp;"


class Echo(Writer):
    """Repeats the last message, and keeps the prompt for the test to see."""

    def prepare(self, request):
        Echo.prompt = request.prompt
        text = "".join(part.get("text", "") for part in request.prompt.messages[-1]["content"])
        if text == "refuse":
            raise InputError(f"no {MARKUP}")
        return text.split() or ["ok"]

    def step(self):
        time.sleep(0.03)
        return super().step()


def echo_engine(**options):
    options |= {"stage_0_class": f"{__name__}:Echo"}
    return AsyncOmni(deploy_config=TOY, executor="inline", **options)


@pytest.fixture(scope="module")
def echo():
    with echo_engine() as omni, serving(omni) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens the page. No script may fail, no policy be broken, and no request leave the origin."""
    page, faults = browser.new_page(), []

    def open_page(server):
        own = (f"{server.url}/", f"blob:{server.url}/", "data:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.add_init_script(SPY)
        page.goto(server.url)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        return page

    yield open_page
    page.close()
    assert not faults


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def await_replies(page, count):
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)


def until(page, condition):
    wait_until(lambda: page.evaluate(condition))


def heard(page):
    pieces = page.evaluate("scheduled.map(({at, now, samples}) => ({at, now, samples}))")
    return pieces, np.concatenate([piece["samples"] for piece in pieces])


def test_a_picture_gets_the_engines_text_and_speech(visit, tiny_vlm, tiny_voice, tmp_path):
    sample_image().save(tmp_path / "house.png")
    options = {"executor": "inline", "voice": tiny_voice, "stage_0_devices": "cpu"}
    with AsyncOmni(tiny_vlm, **options) as omni, serving(omni) as server:
        page = visit(server)
        expect(page.locator(".stage b")).to_have_text(["hearing", "thinker", "talker", "token2wav"])
        expect(page.locator("#voice option")).to_have_text(["tiny"])
        page.locator("#files").set_input_files(tmp_path / "house.png")
        page.get_by_label("Max tokens").fill("30")
        ask(page, "What is this?")
        await_replies(page, 1)

        encoded = base64.b64encode((tmp_path / "house.png").read_bytes()).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
        completion = server.client.chat.completions.create(
            model="omni",
            messages=chat(image, "What is this?")["messages"],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "wav"},
            max_tokens=30,
        )
    expected = completion.choices[0].message
    speech, _ = soundfile.read(io.BytesIO(base64.b64decode(expected.audio.data)))
    assert expected.content.strip()
    assert page.locator(".reply .text").text_content().strip() == expected.content.strip()
    assert speech.any()
    np.testing.assert_allclose(heard(page)[1], speech, atol=1e-4)
    expect(page.locator("[data-name='First audio'] b")).to_contain_text("s")
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 512


def test_a_reply_that_was_cut_says_why(visit):
    with parrot_engine() as omni, serving(omni) as server:
        page = visit(server)
        for count, (text, why) in enumerate(
            [("a loop", "repeating"), ("enough", "speech was cut")], 1
        ):
            ask(page, text)
            await_replies(page, count)
            expect(page.locator(".reply .figures").last).to_contain_text(why)


def test_speech_has_no_seams_and_can_be_heard_again(visit, echo):
    page, words = visit(echo), "streams without seams"
    ask(page, words)
    again = page.get_by_label("The spoken reply")
    expect(again).to_be_attached()  # Only once the last piece has been played.
    pieces, samples = heard(page)
    np.testing.assert_allclose(samples, expected_audio(words), atol=1e-4)
    assert len(pieces) == 3
    for before, piece in pairwise(pieces):
        end = before["at"] + len(before["samples"])
        assert piece["at"] == pytest.approx(end, abs=1e-3) or piece["now"] >= end - 1
    until(page, "document.querySelector('.reply audio').duration > 0")
    assert again.evaluate("audio => audio.duration") == pytest.approx(len(samples) / 24000, 1e-3)


def test_text_and_speech_arrive_in_vllm_omnis_style_too(visit, echo):
    with serving(echo.omni, response_style="vllm-omni") as server:
        page = visit(server)
        ask(page, "two words")
        await_replies(page, 1)
    assert page.locator(".reply .text").text_content() == "two words "
    np.testing.assert_allclose(heard(page)[1], expected_audio("two words"), atol=1e-4)


def test_stop_silences_the_page_and_frees_the_stages(visit, echo):
    page = visit(echo)
    ask(page, "forever")
    expect(page.locator(".stage .state").first).to_have_text("1 running")
    until(page, "scheduled.length > 3")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("[data-name=Stopped]")).to_be_visible()
    assert page.evaluate("scheduled.every(piece => piece.stopped || piece.ended)")
    wait_until(lambda: live_counts(echo.http.get("/status").json()) == [0, 0, 0])
    expect(page.locator(".stage .state")).to_have_text(["idle"] * 3)

    said = page.locator(".reply .text").text_content().strip()
    ask(page, "next")
    await_replies(page, 2)
    turns = [(turn["role"], turn["content"][0]["text"]) for turn in Echo.prompt.messages]
    assert turns == [("user", "forever"), ("assistant", said), ("user", "next")]
    page.get_by_role("button", name="New chat").click()
    await_replies(page, 0)
    ask(page, "again")
    await_replies(page, 1)
    assert len(Echo.prompt.messages) == 1


def test_each_stage_says_which_of_its_replicas_are_down(visit, echo):
    real = echo.http.get("/status").json()
    first, (replica,) = real["stages"][0], real["stages"][0]["replicas"]
    cases = {
        "restarting": [{"state": "restarting", "restarts": 2}],
        "1 of 2 restarting": [{"state": "restarting"}, {"running": 1}],
        "1 of 3 failed": [{"state": "restarting"}, {"state": "failed"}, {}],
        "3 waiting": [{"waiting": 3}],
        "3 running, 1 waiting": [{"running": 1}, {"running": 2, "waiting": 1}],
    }
    idle = replica | {"running": 0, "waiting": 0}
    stages = [first | {"replicas": [idle | own for own in case]} for case in cases.values()]
    page = visit(echo)
    page.route("**/status", lambda route: route.fulfill(json=real | {"stages": stages}))
    ask(page, "hi")
    expect(page.locator(".stage .state")).to_have_text(list(cases))
    expect(page.locator(".stage .note").first).to_have_text("cpu · restarting · 2 restarts")

    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#stages-note")).to_have_text("The server cannot be reached.")
    expect(page.locator(".stage")).to_have_count(0)


def test_markup_stays_text_and_a_refused_turn_can_be_mended(visit, echo):
    page = visit(echo)
    page.get_by_label("Speak the replies").uncheck()
    alert = page.get_by_role("alert")
    ask(page, "refuse")
    expect(alert).to_contain_text(f"no {MARKUP}")
    expect(page.get_by_label("Message")).to_have_value("refuse")

    page.evaluate(HAND_OVER, ["drop", MARKUP, "text/plain"])
    expect(alert).to_contain_text(f"{MARKUP} is not a picture")
    page.evaluate(HAND_OVER, ["paste", "broken.png", "image/png"])
    ask(page, MARKUP)
    expect(alert).to_contain_text("image 0")
    page.get_by_label("Remove broken.png").click()
    page.get_by_role("button", name="Send").click()
    await_replies(page, 1)
    expect(page.locator("#log .text")).to_have_text([MARKUP, MARKUP])
    assert page.locator("#log .text *").count() == 0
    assert len(Echo.prompt.messages) == 1

    ask(page, "half break-step")
    expect(alert).to_contain_text("stage 'writer' failed")
    expect(page.locator(".reply .text").last).to_have_text("half")
    assert page.evaluate("scheduled.length") == 0


def test_what_was_heard_stands_under_its_own_recording(visit, monkeypatch):
    words = {100: [MARKUP], 200: ["Second."], 300: []}
    monkeypatch.setattr(Ears, "recognise", lambda _, samples, __: words[len(samples)])
    with hearing_engine() as omni, serving(omni) as server:
        page = visit(server)
        expect(page.locator(".stage .state").first).to_have_text("not loaded")
        page.locator("#speak").uncheck()
        for turn, lengths in enumerate([[100], [], [200, 300]], 1):
            files = [{"name": "a.wav", "mimeType": "audio/wav", "buffer": clip(n)} for n in lengths]
            page.locator("#files").set_input_files(files)
            ask(page, "Well?")
            await_replies(page, turn)
        shown = [
            turn.locator(".heard li").all_inner_texts() for turn in page.locator(".user").all()
        ]
        assert shown == [[f"“{MARKUP}”"], [], ["“Second.”", "No words were heard."]]


def let_it_record(page):
    until(page, "window.recordedBytes > 0")  # On a busy machine, the encoder starts late.
    page.wait_for_timeout(RECORDING_MS)


def test_recordings_reach_the_model_and_the_devices_are_released(visit, echo):
    page = visit(echo)
    attached = page.locator("#attachments li")
    for count, button in enumerate(("Take photo", "Record video"), 1):
        page.get_by_label("Use the camera").click()
        until(page, "document.querySelector('#viewfinder').currentTime > 0")
        page.get_by_role("button", name=button).click()
        if button == "Record video":
            let_it_record(page)
            page.get_by_role("button", name="Finish video").click()
        expect(attached).to_have_count(count)
    page.get_by_label("Record sound").click()
    expect(page.get_by_label("Record sound")).to_have_attribute("aria-pressed", "true")
    let_it_record(page)
    page.get_by_role("button", name="Send").click()  # This ends the recording too.
    await_replies(page, 1)
    assert {kind: len(items) for kind, items in Echo.prompt.media.items()} == {
        "image": 1,
        "video": 1,
        "audio": 1,
    }
    assert set(page.evaluate("tracks.map(track => track.readyState)")) == {"ended"}


def test_it_asks_for_the_key_and_fits_a_phone_and_a_text_pipeline(visit):
    with (
        echo_engine(output_modalities=["text"]) as omni,
        serving(omni, api_key=["right"]) as server,
    ):
        page = visit(server)
        page.set_viewport_size({"width": 320, "height": 560})
        for key, note in (("wrong", "this tab"), ("right", "refused")):
            expect(page.get_by_role("dialog")).to_contain_text(note)
            page.get_by_label("Key", exact=True).fill(key)
            page.get_by_role("button", name="Connect").click()
        expect(page.get_by_label("Speak the replies")).to_be_disabled()
        expect(page.get_by_label("Speak the replies")).to_be_hidden()
        ask(page, "x" * 200)
        expect(page.locator(".reply .text")).to_have_text("x" * 200)
        page.evaluate(HAND_OVER, ["drop", "clip.wav", "audio/wav"])
        for name in ("Attach a picture", "Send", "Remove clip.wav"):
            expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
        assert page.evaluate("scroller.scrollWidth <= 320 && document.body.scrollWidth <= 320")
