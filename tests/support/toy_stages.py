"""Stages without models. The prompt's words are commands, and the audio spells their lengths."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from omni_runtime import hub
from omni_runtime.stage import Chunk, InputError, Mark, Stage, StageSettings, ToolCall

SAMPLES_PER_LETTER = 1000


def expected_audio(text):
    runs = [np.full(len(word) * SAMPLES_PER_LETTER, len(word) / 100) for word in text.split()]
    return np.concatenate([[], *runs]).astype(np.float32)


def call_word(name, **arguments):
    """The word for which the writer calls a function."""
    return f"call:{name}:" + json.dumps(arguments, separators=(",", ":")).replace(" ", r"\u0020")


def _with_calls_cut(words):
    """A call takes three steps: its name, and each half of its arguments."""
    steps, index = [], 0
    for word in words:
        if word.startswith("call:"):
            _, name, arguments = word.split(":", 2)
            halves = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
            steps += [ToolCall(index, "", name, piece) for piece in ("", *halves)]
            index += 1
        else:
            steps.append(word)
    return steps


class ToySettings(StageSettings):
    load_seconds: float = 0
    download_seconds: float = 0
    download_mark: str = ""
    """The file that it makes when its download has begun."""
    loading_until: str | None = None
    """It loads until this file exists."""
    load_error: str | None = None
    report_to: str | None = None
    fetch: str | None = None
    """A file of its model, whose text it reports."""
    broken_while: str | None = None
    """It cannot start while this file exists."""


class Toy(Stage):
    Settings = ToySettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.live = {}
        time.sleep(settings.load_seconds)
        while settings.loading_until and not Path(settings.loading_until).exists():
            time.sleep(0.01)
        if settings.download_seconds:
            with hub.Repository("some/model")._hub_call():
                Path(settings.download_mark).touch()
                time.sleep(settings.download_seconds)
        if settings.load_error:
            raise RuntimeError(settings.load_error)
        if settings.broken_while and Path(settings.broken_while).exists():
            raise RuntimeError("the disk is gone")
        if settings.report_to:
            given = {
                "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
                "device": context.device,
                "share": context.gpu_memory_utilization,
                "flavour": os.environ.get("TOY_FLAVOUR"),
            }
            if settings.fetch:
                given["fetched"] = context.repository.file(settings.fetch).read_text()
            Path(settings.report_to, f"{type(self).__name__}-{os.getpid()}").write_text(
                json.dumps(given)
            )

    def drop(self, request_id):
        self.live.pop(request_id, None)


class Writer(Toy):
    """Repeats the prompt a word per step. A token id is the size of the batch that made it.

    A `call_word` becomes a call, and "think:hm" the reasoning "hm ". "cut-short" ends the reply
    as `max_tokens` would.
    """

    def prepare(self, request):
        if "refuse" in request.prompt.text:
            raise InputError("the writer refuses")
        if request.prompt.text == "exit":
            sys.exit("a library gave up")
        if request.prompt.text == "bad-card":
            raise RuntimeError("CUDA error: an illegal memory access")
        if request.prompt.text == "wedge":
            time.sleep(3600)
        return request.prompt.text.split()

    def add(self, request, words):
        self.live[request.request_id] = _with_calls_cut(words)

    def has_work(self):
        return bool(self.live)

    def step(self):
        time.sleep(0.005)
        chunks, batch = [], len(self.live)
        for request_id, words in list(self.live.items()):
            word = words[0] if words[0] == "forever" else words.pop(0)
            calls, word = ([word], "") if isinstance(word, ToolCall) else ([], word)
            if word == "break-step":
                raise RuntimeError("the step broke")
            if word == "segfault":
                os.kill(os.getpid(), signal.SIGKILL)
            if word.startswith("block:"):
                while not Path(word.removeprefix("block:")).exists():
                    time.sleep(0.01)
            chunk = Chunk(request_id, f"{word} ", [batch], finish_reason=None if words else "stop")
            if calls:
                chunk.text, chunk.tool_calls, chunk.flush = "", calls, True
            if word.startswith("think:"):
                chunk.text, chunk.reasoning = "", chunk.text.removeprefix("think:")
            if word == "cut-short":
                chunk.text, chunk.finish_reason, words = "", "length", []
            if word == "unsendable":
                chunk.tensors["bad"] = object()
            chunks.append(chunk)
            if not words:
                self.drop(request_id)
        return chunks


class Transform(Toy):
    def add(self, request, prepared):
        self.live[request.request_id] = []

    def receive(self, chunk):
        self.live[chunk.request_id].append(self.convert(chunk))

    def has_work(self):
        return any(self.live.values())

    def step(self):
        chunks = [pending.pop(0) for pending in self.live.values() if pending]
        for chunk in chunks:
            if chunk.last:
                self.drop(chunk.request_id)
        return chunks


class Relay(Transform):
    """It marks the end of each chunk's last word."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.so_far = {}

    def drop(self, request_id):
        super().drop(request_id)
        self.so_far.pop(request_id, None)

    def convert(self, chunk):
        if "break-relay" in chunk.text:
            raise RuntimeError("the relay broke")
        wave = expected_audio(chunk.text)
        tensors = {"wave": wave[None] if "stereo" in chunk.text else wave}
        end = "length" if "enough" in chunk.text else chunk.finish_reason
        samples, characters = self.so_far.get(chunk.request_id, (0, 0))
        self.so_far[chunk.request_id] = samples + len(wave), characters + len(chunk.text)
        said = Mark(samples + len(wave), characters + len(chunk.text.rstrip()))
        marks = [said] if len(wave) else []
        return Chunk(chunk.request_id, tensors=tensors, finish_reason=end, marks=marks)


class Speaker(Transform):
    """Its token ids are the seed that it was given."""

    def add(self, request, prepared):
        super().add(request, prepared)
        self.seed = request.sampling.seed

    def convert(self, chunk):
        ids = [self.seed] if chunk.last else []
        audio, end = chunk.tensors["wave"], chunk.finish_reason
        return Chunk(chunk.request_id, "", ids, audio, finish_reason=end, marks=chunk.marks)


class Reader(Writer):
    """It knows only whole texts to speak."""

    tasks = ("speak",)


class Dictation(Transform):
    """It passes on the pieces of a text to speak."""

    tasks = streamed_tasks = ("speak",)

    def convert(self, chunk):
        return chunk


class CoreCounter(Writer):
    """Its token ids are the cores that each step was offered."""

    def step(self):
        cores = self.context.share_cores()
        chunks = super().step()
        for chunk in chunks:
            chunk.token_ids = [cores]
        return chunks


class Hog(Relay):
    """Stays busy from its first input until its request is dropped."""

    def step(self):
        time.sleep(0.01)
        return []


def with_trap(stage_class, folder):
    """A real stage that stops for good in mid-reply, and leaves the rest to a test.

    A file in `folder`, named by its process id, says after how many chunks. It is then renamed.
    """

    class Trapped(stage_class):
        chunks_made = 0

        def step(self):
            trap = Path(folder, str(os.getpid()))
            if trap.exists() and self.chunks_made >= int(trap.read_text()):
                trap.rename(trap.with_suffix(".sprung"))
                time.sleep(3600)
            chunks = super().step()
            self.chunks_made += len(chunks) * trap.exists()
            return chunks

    return Trapped


class Confused(Writer):
    def has_work(self):
        Confused.calls += 1
        raise AttributeError("a typo")

    num_waiting = has_work
    calls = 0
