"""How far `omni-runtime serve` grows while 32 clients send small files that decode to a lot.

python benchmarks/media_memory.py [--seconds 10] [ROUND ...]

One server takes every round, so what an earlier one left behind counts in the later ones. Memory
is the sum of the proportional set sizes of all its processes, which counts the object store once.
A watchdog kills the server if that grows past --cap. Linux only.
"""

import argparse
import base64
import http.client
import io
import json
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image

CLIENTS = 32
Part = dict[str, Any]


def part(kind: str, data: bytes) -> Part:
    url = f"data:;base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def pictures(count: int, mode: str, side: int, form: str, **options: Any) -> list[Part]:
    """Blank but for one pixel. No two are alike."""
    parts = []
    for number in range(count):
        buffer, image = io.BytesIO(), Image.new(mode, (side, side))
        image.putpixel(divmod(number, side), 1)
        image.save(buffer, form, **options)
        parts.append(part("image", buffer.getvalue()))
    return parts


def animation(side: int) -> list[Part]:
    buffer, frames = io.BytesIO(), [Image.new("L", (side, side), 30 * n) for n in range(8)]
    frames[0].save(buffer, "GIF", append_images=frames[1:])
    return [part("video", buffer.getvalue())]


def flac(minutes: int, rate: int, stated_seconds: int | None = None) -> list[Part]:
    """Silent but for a beep at the start, so that Whisper has something to hear."""
    buffer, size = io.BytesIO(), 65_535
    with av.open(buffer, "w", format="flac") as container:
        options = {"frame_size": str(size), "compression_level": "0"}
        track = container.add_stream("flac", rate, options, layout="mono")
        beep = (8000 * np.sin(np.arange(size) * 2500 / rate)).astype(np.int16)[None]
        for number in range(minutes * 60 * rate // size):
            frame = av.AudioFrame.from_ndarray(beep * (number == 0), layout="mono")
            frame.sample_rate = rate
            container.mux(track.encode(frame))
        container.mux(track.encode())
    data = bytearray(buffer.getvalue())
    if stated_seconds is not None:
        data[21:26] = (data[21] >> 4 << 36 | rate * stated_seconds).to_bytes(5)
    return [part("audio", bytes(data))]


def video(side: int) -> list[Part]:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "x264-params": "ref=16:cabac=1"}
        track = container.add_stream("libx264", 1, options, width=side, height=side)
        frame = av.VideoFrame.from_ndarray(np.zeros((side * 3 // 2, side), np.uint8), "yuv420p")
        for frame.pts in range(20):
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return [part("video", buffer.getvalue())]


FILES: dict[str, Callable[[], list[Part]]] = {
    "png-1-bit": partial(pictures, 1, "1", 14_400, "PNG"),
    "png-rgba": partial(pictures, 1, "RGBA", 10_000, "PNG"),
    "30-pngs": partial(pictures, 30, "1", 2800, "PNG"),
    "8-pngs": partial(pictures, 8, "1", 2800, "PNG"),
    "60-pngs": partial(pictures, 60, "1", 1200, "PNG"),
    "120-dots": partial(pictures, 120, "1", 16, "PNG"),
    "webp": partial(pictures, 1, "RGBA", 8000, "WEBP", lossless=True, method=0),
    "gif": partial(animation, 4000),
    "h264-small": partial(video, 16),
    "h264": partial(video, 3000),
    "h264-large": partial(video, 6000),
    "flac-29-min": partial(flac, 29, 48_000),
    "flac-384-khz": partial(flac, 20, 384_000),
    "flac-2-hours": partial(flac, 120, 16_000),
    "flac-1-khz": partial(flac, 120, 1000),
    "flac-understated": partial(flac, 120, 16_000, 1),
}


class Watchdog:
    def __init__(self, pid: int, cap: float) -> None:
        self._server, self._cap = psutil.Process(pid), cap
        self._processes = [self._server, *self._server.children(recursive=True)]
        self.before = self._size()
        self.peak = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _size(self) -> int:
        rollups = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in self._processes)
        return 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", rollups, re.MULTILINE)))

    def _watch(self) -> None:
        with suppress(OSError):  # The server has ended.
            while self.peak < self._cap:
                growth = self._size() - self.before
                self.peak = max(self.peak, growth)
                time.sleep(0.05)
            print("The server passed the cap, and is killed")
            self._server.kill()


def ask(address: str, parts: list[Part], timeout: float) -> tuple[int, float]:
    """The status, and the seconds that it took. The salt keeps the caches from sparing work."""
    message = {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}
    body = {"messages": [message], "max_tokens": 4, "timeout": timeout}
    began, connection = time.perf_counter(), http.client.HTTPConnection(address)
    try:
        text = json.dumps(body | {"cache_salt": uuid.uuid4().hex})
        connection.request("POST", "/v1/chat/completions", text)
        return connection.getresponse().status, time.perf_counter() - began
    finally:
        connection.close()


def run_round(address: str, bodies: list[list[Part]], seconds: float) -> str:
    with ThreadPoolExecutor(CLIENTS) as pool:
        calls = [
            pool.submit(ask, address, bodies[n % len(bodies)], seconds) for n in range(CLIENTS)
        ]
        texts = [ask(address, [], 60)]
        while not all(call.done() for call in calls):
            time.sleep(1)
            texts.append(ask(address, [], 60))
    answers = [call.result() for call in calls]
    refusals = [took for status, took in answers if status == 400]
    return (
        f"statuses {dict(Counter(status for status, _ in answers))}"
        + (f", the last 400 after {max(refusals):.1f} s" if refusals else "")
        + f"; {sum(status == 200 for status, _ in texts)} of {len(texts)} texts answered, "
        f"the slowest in {max(took for _, took in texts):.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="*", help=f"{', '.join(FILES)}, mixed (default: all)")
    parser.add_argument("--seconds", type=float, default=10, help="a request's timeout")
    parser.add_argument("--cap", type=float, default=3e9, help="bytes of growth")
    args = parser.parse_args()
    rounds = args.rounds or [*FILES, "mixed"]
    if unknown := set(rounds) - {*FILES, "mixed"}:
        parser.error(f"unknown round '{unknown.pop()}'")
    bodies = {name: make() for name, make in FILES.items() if name in rounds or "mixed" in rounds}
    command = [sys.executable, "-m", "omni_runtime", "serve", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            lines = (re.match(r"Serving .* at http://(\S+)", line) for line in server.stdout or ())
            address = next(filter(None, lines))[1]
            ask(address, [], 60)
            watchdog = Watchdog(server.pid, args.cap)
            print(f"After one text request the server has {watchdog.before / 1e6:.0f} MB")
            for name in rounds:
                sent = list(bodies.values()) if name == "mixed" else [bodies[name]]
                watchdog.peak = 0
                outcome = run_round(address, sent, args.seconds)
                print(
                    f"{name} ({max(len(json.dumps(body)) for body in sent) / 1e3:.0f} KB): grew by "
                    f"{watchdog.peak / 1e6:.0f} MB; {outcome}",
                    flush=True,
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
