"""Live calls over the WebSocket: the delay beside Pipecat's, several at once, and a long one.

FOLDER is as for hearing.py. TURN_MODEL is Smart Turn's ONNX file, which both sides are given.

    python benchmarks/calls.py delay FOLDER TURN_MODEL --peer PYTHON LLAMA_SERVER GGUF CONVERTED
    python benchmarks/calls.py many FOLDER TURN_MODEL
    python benchmarks/calls.py long FOLDER TURN_MODEL

PYTHON has what pipecat_peer.py needs. GGUF is the default model through llama.cpp's
`convert_hf_to_gguf.py --outtype q8_0`, and CONVERTED is as for hearing.py.
"""

import argparse
import asyncio
import base64
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soxr
import torch
from hearing import RATE, error_rate, read_folder
from huggingface_hub import hf_hub_download
from service import serve
from silero_vad import get_speech_timestamps, load_silero_vad
from websockets.asyncio.client import ClientConnection, connect

WIRE_RATE, PIECE_S = 24_000, 0.02
SYSTEM, MAX_TOKENS = "You are a helpful assistant. Answer in one short sentence.", 24
LISTENS_S, GIVES_UP_S = 1.5, 15
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass
class Clip:
    pcm: bytes
    speech_ends_s: float
    words: str


@dataclass
class Turn:
    """Times are seconds after the caller's last word."""

    said: str
    last_word: float = float("inf")
    delay: float = float("inf")
    parts: dict[str, float] = field(default_factory=dict)
    heard: list[str] = field(default_factory=list)


def read_clips(folder: Path) -> list[Clip]:
    """Speech ends where Silero says, or sooner if the sound has fallen by 30 dB for good."""
    clips, detector = [], load_silero_vad()
    for samples, words in zip(*read_folder(folder), strict=True):
        spans = get_speech_timestamps(torch.from_numpy(samples), detector, speech_pad_ms=0)
        frames = samples[: spans[-1]["end"] // 160 * 160].reshape(-1, 160).std(1)
        end_s = (np.flatnonzero(frames > frames.max() / 30)[-1] + 1) / 100
        pcm = (soxr.resample(samples, RATE, WIRE_RATE).clip(-1, 1) * 32767).astype("<i2")
        clips.append(Clip(pcm.tobytes(), end_s, words))
    return clips


class Caller:
    """It speaks in real time, listens to each reply for a moment, and then speaks again."""

    def __init__(self, connection: ClientConnection, is_peer: bool) -> None:
        self._connection, self._is_peer = connection, is_peer
        self._due = time.perf_counter()
        self.turns = [Turn("")]

    async def send(self, pcm: bytes) -> None:
        event = {"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm).decode()}
        await self._connection.send(pcm if self._is_peer else json.dumps(event))

    async def play(self, pcm: bytes) -> None:
        """A piece goes when its last sample has been spoken, as from a microphone."""
        size = 2 * round(PIECE_S * WIRE_RATE)
        for start in range(0, len(pcm), size):
            self._due += len(piece := pcm[start : start + size]) / 2 / WIRE_RATE
            await asyncio.sleep(self._due - time.perf_counter())
            await self.send(piece)

    async def ask(self, clip: Clip) -> None:
        self.turns.append(turn := Turn(clip.words, self._due + clip.speech_ends_s))
        await self.play(clip.pcm)
        while self._due < turn.last_word + min(turn.delay + LISTENS_S, GIVES_UP_S):
            await self.play(silence(PIECE_S))

    async def listen(self) -> None:
        async for message in self._connection:
            turn, event = self.turns[-1], {} if isinstance(message, bytes) else json.loads(message)
            kind, now = event.get("type", "audio"), time.perf_counter() - turn.last_word
            if kind in ("audio", "response.output_audio.delta") and now > 0:
                turn.delay = min(turn.delay, now)
            elif kind in ("pause", "hearing", "turn") and turn.delay == float("inf"):
                turn.parts[f"until {kind}"] = round(1000 * now)
            elif kind == "thinker" and now > 0:
                turn.parts.setdefault("until thinker", round(1000 * now))
            elif kind == "response.done" and now > 0:
                turn.parts = turn.parts or event["response"].get("delay_ms") or {}
            if kind == "hearing" or kind.endswith("transcription.completed"):
                turn.heard.append(event.get("text") or event.get("transcript", ""))


def silence(seconds: float) -> bytes:
    return bytes(2 * round(seconds * WIRE_RATE))


async def set_up(connection: ClientConnection, is_peer: bool, detection: Any) -> None:
    listening = {"turn_detection": detection, "transcription": {"language": "en"}}
    session = {"type": "realtime", "instructions": SYSTEM, "max_output_tokens": MAX_TOKENS}
    if not is_peer:
        session |= {"audio": {"input": listening}}
        await connection.send(json.dumps({"type": "session.update", "session": session}))
    await next_event(connection, "session.updated")


async def next_event(connection: ClientConnection, kind: str) -> dict[str, Any]:
    while (event := json.loads(await connection.recv()))["type"] != kind:
        if event["type"] == "error":
            raise SystemExit(event)
    return event


async def hold_call(
    url: str, clips: list[Clip], is_peer: bool = False, lead_s: float = 1
) -> list[Turn]:
    async with connect(url, compression=None, ping_interval=None) as connection:
        await set_up(connection, is_peer, {"type": "semantic_vad", "eagerness": "high"})
        caller = Caller(connection, is_peer)
        listening = asyncio.create_task(caller.listen())
        await caller.play(silence(lead_s))
        for clip in clips:
            await caller.ask(clip)
        listening.cancel()
        return caller.turns[1:]


def median_delay(turns: list[Turn]) -> float:
    return float(np.median([turn.delay for turn in turns]))


def report(name: str, turns: list[Turn]) -> None:
    delays = np.array([min(turn.delay, GIVES_UP_S) for turn in turns])
    errors = error_rate([turn.said for turn in turns], [" ".join(turn.heard) for turn in turns])
    print(f"{name}: median {np.median(delays):.3f} s, 95th {np.percentile(delays, 95):.3f} s")
    for turn in turns:
        print(f"  {turn.delay:.3f} s {turn.parts} {turn.heard}")
    print(f"  {len(turns)} turns, with a word error rate of {errors:.3f}")
    names = dict.fromkeys(name for turn in turns for name in turn.parts)
    parts = {n: round(np.median([t.parts[n] for t in turns if n in t.parts])) for n in names}
    print(f"  medians of the parts, in ms: {parts}", flush=True)


@contextmanager
def ours(args: argparse.Namespace) -> Iterator[tuple[str, int]]:
    keys = [f"turn_model={args.turn_model}", *args.set]
    with serve("vlm_voice", *(flag for key in keys for flag in ("--set", key))) as server:
        yield server.url.replace("http", "ws", 1) + "/v1/realtime", server.process.pid


@contextmanager
def theirs(args: argparse.Namespace) -> Iterator[str]:
    python, llama, gguf, whisper = args.peer
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice, cores = hf_hub_download("rhasspy/piper-voices", VOICE), len(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def start(*command: object) -> int:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            process = stack.enter_context(
                subprocess.Popen(
                    [*map(str, command), "--port", str(port)],
                    env=os.environ | {"OMP_NUM_THREADS": str(cores), "ORT_DISABLE_TELEMETRY": "1"},
                )
            )
            stack.callback(process.kill)
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    return port
                time.sleep(0.2)
            raise SystemExit(f"{command[0]} did not start")

        flags = f"--host 127.0.0.1 -t {cores} -c 4096 -np 1 --offline --log-disable"
        llm = start(llama, "-m", gguf, *flags.split(), *args.llama_flags.split())
        port = start(
            *(python, Path(__file__).with_name("pipecat_peer.py"), "--voice", voice),
            *("--llm", f"http://127.0.0.1:{llm}/v1", "--whisper", whisper, "--system", SYSTEM),
            *("--turn-model", args.turn_model, "--max-tokens", MAX_TOKENS),
        )
        yield f"ws://127.0.0.1:{port}/"


def warm_up(url: str, clips: list[Clip], is_peer: bool = False) -> None:
    while median_delay(asyncio.run(hold_call(url, clips[:1], is_peer))) > GIVES_UP_S / 2:
        print("Still starting")


def delay(args: argparse.Namespace, clips: list[Clip]) -> None:
    """The two sides take turns, a call of ten clips each."""
    with ExitStack() as stack:
        sides = {"omni-runtime": stack.enter_context(ours(args))[0]}
        sides |= {"Pipecat": stack.enter_context(theirs(args))} if args.peer else {}
        turns: dict[str, list[Turn]] = {name: [] for name in sides}
        for name, url in sides.items():
            warm_up(url, clips, name == "Pipecat")
        for start in range(0, len(clips), 10):
            for name, url in sides.items():
                turns[name] += asyncio.run(hold_call(url, clips[start:][:10], name == "Pipecat"))
        for name, own in turns.items():
            report(name, own)


def many(args: argparse.Namespace, clips: list[Clip]) -> None:
    """Each number of calls shares out the same clips."""

    async def at_once(url: str, count: int) -> list[Turn]:
        calls = [hold_call(url, clips[n::count], lead_s=1 + 8 * n / count) for n in range(count)]
        return [turn for turns in await asyncio.gather(*calls) for turn in turns]

    with ours(args) as (url, _):
        warm_up(url, clips)
        for count in args.calls:
            report(f"{count} at once", asyncio.run(at_once(url, count)))


def long(args: argparse.Namespace, clips: list[Clip]) -> None:
    """200 turns. Each is sent at once, so its delay has all of its hearing."""

    async def talk(url: str, server: psutil.Process) -> None:
        async with connect(url, compression=None) as connection:
            await set_up(connection, False, {"type": "server_vad", "silence_duration_ms": 2000})
            brief = {"type": "realtime", "max_output_tokens": 8}
            await connection.send(json.dumps({"type": "session.update", "session": brief}))
            caller, delays = Caller(connection, False), []
            for number in range(1, 201):
                await caller.send(short[number % len(short)].pcm + silence(2.2))
                began = time.perf_counter()
                await next_event(connection, "response.output_audio.delta")
                delays.append(time.perf_counter() - began)
                await next_event(connection, "response.done")
                if number % 40 == 0:
                    held = [p.memory_full_info().pss for p in (server, *server.children(True))]
                    print(
                        f"To turn {number}: median {np.median(delays[-40:]):.3f} s; the server has "
                        f"{held[0] / 1e6:.0f} MB, and with its stages {sum(held) / 1e6:.0f} MB"
                    )

    short = sorted(clips, key=lambda clip: len(clip.pcm))[:10]
    with ours(args) as (url, pid):
        warm_up(url, clips)
        asyncio.run(talk(url, psutil.Process(pid)))


def main() -> None:
    parts = {"delay": delay, "many": many, "long": long}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("turn_model")
    parser.add_argument("--peer", nargs=4, metavar=("PYTHON", "LLAMA_SERVER", "GGUF", "CONVERTED"))
    parser.add_argument("--llama-flags", default="-fa off")
    parser.add_argument("--set", action="append", default=[], help="one of our deploy keys")
    parser.add_argument("--calls", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--every", type=int, default=1, help="take only every Nth clip")
    args = parser.parse_args()
    parts[args.part](args, read_clips(args.folder)[:: args.every])


if __name__ == "__main__":
    main()
