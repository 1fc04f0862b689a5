"""What a listener experiences of one stream, and what the process tree costs in memory."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import psutil

from ...request.outputs import OmniRequestOutput
from ...stage import SAMPLE_RATE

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


def record_stream(deltas: Iterable[OmniRequestOutput]) -> StreamRecord:
    record, began = StreamRecord(), time.perf_counter()
    for delta in deltas:
        record.add(delta, time.perf_counter() - began)
    return record


class PeakMemory:
    """The highest sampled total of this process and its descendants: PSS on Linux, else RSS."""

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._done.wait(_MEMORY_INTERVAL_S):
            self._sample()

    def _sample(self) -> None:
        total, own = 0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):  # It has just exited.
                total += (
                    process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
                )
        self.bytes = max(self.bytes, total)
