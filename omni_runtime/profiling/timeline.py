"""What each stage did for each request, and when: recorded apart, written as one Perfetto file."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_MAX_SPANS = 500_000  # For each recorder. The oldest go first.


class Span(NamedTuple):
    request_id: str | None
    """None for the stage as a whole."""
    name: str
    began: float
    """Seconds on the wall clock, the only one that machines share."""
    ended: float
    chunk: int | None = None


class Recorder:
    def __init__(self) -> None:
        self.is_on = False
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._notes: dict[str, str] = {}

    def span(self, request_id: str | None, name: str, began: float, ended: float) -> None:
        if self.is_on:
            self._spans.append(Span(request_id, name, began, ended))

    @contextmanager
    def timed(self, request_id: str, name: str) -> Iterator[None]:
        began = time.time()
        yield
        self.span(request_id, name, began, time.time())

    def transfer(self, request_id: str, chunk: int, made_at: float, name: str = "transfer") -> None:
        """A chunk has just arrived."""
        if self.is_on:
            self._spans.append(Span(request_id, name, made_at, time.time(), chunk))

    def note(self, request_id: str, activity: str) -> None:
        if self.is_on:
            self._notes[request_id] = activity

    def take_notes(self) -> dict[str, str]:
        notes, self._notes = self._notes, {}
        return notes

    def stop(self) -> list[Span]:
        self.is_on = False
        spans, self._spans = self._spans, deque(maxlen=_MAX_SPANS)
        return list(spans)


def write_timeline(path: Path, spans_by_process: dict[str, list[Span]]) -> None:
    """In the Chrome trace format: a process for each replica, and a track for each request."""
    origin = min((span.began for spans in spans_by_process.values() for span in spans), default=0)
    events: list[dict[str, Any]] = []
    for pid, (process, spans) in enumerate(spans_by_process.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        tracks: dict[str | None, int] = {}
        for index, span in enumerate(spans):
            if span.request_id not in tracks:
                tracks[span.request_id] = tid = pid * _MAX_SPANS + len(tracks)
                label = {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid}
                events.append(label | {"args": {"name": span.request_id or "steps"}})
            began = round(1e6 * (span.began - origin))
            ended = max(began, round(1e6 * (span.ended - origin)))
            event = {"name": span.name, "pid": pid, "tid": tracks[span.request_id], "ts": began}
            event["args"] = {"request_id": span.request_id, "chunk": span.chunk}
            if span.chunk is None:
                events.append(event | {"ph": "X", "dur": ended - began})
            else:  # Transfers overlap each other, which only asynchronous events may.
                event |= {"cat": "chunk", "id2": {"local": hex(index)}}
                events += [event | {"ph": "b"}, event | {"ph": "e", "ts": ended}]
    path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
