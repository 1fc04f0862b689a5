"""What a listener experiences of one stream, and what the process tree costs in memory."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ...request.outputs import OmniRequestOutput
from ...stage import SAMPLE_RATE
from ...threads import in_background

# Reading PSS walks every page table, so sampling more often would slow what is being measured.
_MEMORY_INTERVAL_S = 2.0


@dataclass
class StreamRecord:
    """Times are in seconds from the request's start."""

    text: str = ""
    tokens: int = 0
    audio_s: float = 0.0
    first_text_s: float | None = None
    first_audio_s: float | None = None
    total_s: float = 0.0
    gaps_s: list[float] = field(default_factory=list)
    """Each silence of a player that starts with the first chunk and has no buffer."""

    def add(self, delta: OmniRequestOutput, now: float) -> None:
        if delta.audio is None:
            self.tokens += len(delta.outputs[0].token_ids)
            self.add_text(delta.text, now)
        else:
            self.add_audio(len(delta.audio), now)

    def add_text(self, text: str, now: float) -> None:
        self.total_s = now
        self.text += text
        if text and self.first_text_s is None:
            self.first_text_s = now

    def add_audio(self, samples: int, now: float) -> None:
        self.total_s = now
        if not samples:
            return
        if self.first_audio_s is None:
            self.first_audio_s = now
        elif (late := now - (self.first_audio_s + self.audio_s + sum(self.gaps_s))) > 0:
            self.gaps_s.append(late)
        self.audio_s += samples / SAMPLE_RATE


Stream = Callable[[str, int], StreamRecord]
"""Runs a prompt, for a reply of so many tokens."""


def record_stream(deltas: Iterable[OmniRequestOutput]) -> StreamRecord:
    record, began = StreamRecord(), time.perf_counter()
    for delta in deltas:
        record.add(delta, time.perf_counter() - began)
    return record


def measure(
    stream: Stream, requests: list[tuple[str, int]], concurrency: int, with_memory: bool
) -> tuple[list[StreamRecord], float, int | None]:
    """Their records, the seconds they took, and the peak memory. One that fails ends the run."""
    unsent, records, samples = enumerate(requests), {}, []

    def work() -> float:
        for index, request in unsent:
            records[index] = stream(*request)
        return time.perf_counter()

    began = ended = time.perf_counter()
    workers = {in_background(work) for _ in range(concurrency)}
    while workers:
        done, workers = wait(workers, _MEMORY_INTERVAL_S, FIRST_EXCEPTION)
        ended = max([ended, *(worker.result() for worker in done)])
        if with_memory:
            samples.append(_memory_bytes())
    return [records[index] for index in sorted(records)], ended - began, max(samples, default=None)


def _memory_bytes() -> int:
    """Of this process and its descendants: PSS on Linux, else RSS."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):  # It has just exited.
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total
