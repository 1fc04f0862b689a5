"""The playground in headless Chromium, against a real server."""

import shutil
import time
from contextlib import contextmanager
from mimetypes import guess_type

import numpy as np
import pytest
from helpers import TOY, wait_until
from playwright.sync_api import expect, sync_playwright
from serving import serving
from toy_stages import Writer

from omni_runtime import AsyncOmni, InputError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
# Notes each piece of sound that the page schedules or stops, what it records or sends in a call,
# and each device.
SPY = """
window.scheduled = [];
window.tracks = [];
window.sent = [];
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (when) {
  const [rate, samples] = [this.context.sampleRate, this.buffer.getChannelData(0)];
  scheduled.push((this.note = { at: when * rate, now: this.context.currentTime * rate, samples }));
  this.addEventListener("ended", () => (this.note.ended = true));
  start.call(this, when);
};
AudioBufferSourceNode.prototype.stop = function () {
  this.note.stopped = this.context.currentTime * this.context.sampleRate;
  stop.call(this);
};
const record = MediaRecorder.prototype.start;
MediaRecorder.prototype.start = function () {
  window.recordedBytes = 0;
  this.addEventListener("dataavailable", ({ data }) => (recordedBytes += data.size));
  record.call(this, 100);
};
const { send } = WebSocket.prototype;
WebSocket.prototype.send = function (text) {
  window.socket = this;
  sent.push(JSON.parse(text));
  send.call(this, text);
};
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await open(wanted);
  window.wanted = wanted;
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


@contextmanager
def chromium(*flags):
    if not CHROMIUM:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS, *flags])


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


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


def attach(page, *files):
    """Each is a name and its bytes."""
    given = [
        {"name": name, "mimeType": guess_type(name)[0], "buffer": data} for name, data in files
    ]
    page.locator("#files").set_input_files(given)


def said_to_the_model():
    return [
        (turn["role"], *(part.get("text", part["type"]) for part in turn["content"]))
        for turn in Echo.prompt.messages
    ]


def await_replies(page, count):
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)


def until(page, condition):
    wait_until(lambda: page.evaluate(condition))


def heard(page):
    pieces = page.evaluate("scheduled.map(({at, now, samples}) => ({at, now, samples}))")
    return pieces, np.concatenate([piece["samples"] for piece in pieces])
