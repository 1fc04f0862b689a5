"""Decodes requests' media on threads of its own, each once there is memory for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..heap import release_freed_memory
from ..media.meter import Meter, StopDecoding
from ..request.prompts import ParsedPrompt
from ..worker.thread_pool import ThreadPool
from .media_budget import MediaBudget, Share
from .media_reader import MediaReader
from .ticket import Ticket

_THREADS = 4
_LARGE_BYTES, _TICKS_TO_LET_GO = 64_000_000, 3


@dataclass(eq=False)
class _Job(Share):
    ticket: Ticket | None = None
    """None once it is released."""
    parsed: ParsedPrompt | None = None
    is_running: bool = False
    is_handed_over: bool = False


class MediaDecoder:
    """No thread waits for memory. `do` runs an action under the coordinator's lock, and the
    public methods and the two callbacks are called under it.
    """

    def __init__(
        self,
        reader: MediaReader,
        do: Callable[..., None],
        on_decoded: Callable[[Ticket, ParsedPrompt, ParsedPrompt | None], None],
        on_error: Callable[[Ticket, Exception], None],
    ) -> None:
        self._reader, self._do, settings = reader, do, reader.settings
        self._on_decoded, self._on_error = on_decoded, on_error
        self._limit = settings.max_decoded_bytes
        total = max(settings.max_total_decoded_bytes, self._limit)
        self._budget = MediaBudget(total, small=min(_LARGE_BYTES, total // 8))
        # Two pools, so that a refusal does not queue behind long files.
        self._headers = ThreadPool("media-headers", _THREADS)
        self._decoding = ThreadPool("media", _THREADS)
        self._jobs: dict[Ticket, _Job] = {}
        self._lingering: dict[_Job, int] = {}

    def submit(self, ticket: Ticket, parsed: ParsedPrompt) -> None:
        job = self._jobs[ticket] = _Job(ticket=ticket, parsed=parsed)
        self._budget.join(job)
        self._headers.submit(partial(self._estimate, job))

    def release(self, ticket: Ticket) -> None:
        """Frees its memory or its place."""
        if job := self._jobs.pop(ticket, None):
            job.ticket = job.parsed = None
            if job.is_handed_over and job.held > _LARGE_BYTES:
                # The stage, and then the object store, take a moment to let go of their copy.
                self._lingering[job] = _TICKS_TO_LET_GO
            self._update(job)

    def tick(self) -> None:
        for job in list(self._lingering):
            self._lingering[job] -= 1
            if not self._lingering[job]:
                del self._lingering[job]
                self._update(job)

    def _update(self, job: _Job, wanted: int | None = None) -> None:
        if job.ticket is None and not job.is_running and job not in self._lingering:
            self._budget.leave(job)
        elif wanted is not None:
            job.held, job.wanted = 0, wanted
        granted: list[Any] = self._budget.grant()
        for other in granted:
            other.is_running = True
            self._decoding.submit(partial(self._decode, other))

    def _estimate(self, job: _Job) -> None:
        if (parsed := job.parsed) is None or (ticket := job.ticket) is None:
            return
        try:
            job.parsed, peak = self._reader.estimate(ticket, parsed)
        except Exception as error:
            self._do(self._on_error, ticket, error)
        else:
            self._do(self._update, job, peak)

    def _claim(self, job: _Job, total: int) -> None:
        if total > job.held:
            self._do(self._budget.grow, job, total)
        if total > job.held or job.ticket is None:
            raise StopDecoding

    def _decode(self, job: _Job) -> None:
        if job.held > _LARGE_BYTES:  # What the requests before it have let go.
            release_freed_memory()
        meter, wanted = Meter(self._limit, partial(self._claim, job)), None
        try:
            self._hand_over(job, meter)
        except StopDecoding:  # Unless it was aborted, its headers told too little.
            wanted = min(2 * meter.peak, self._limit)
        except Exception as error:
            if (ticket := job.ticket) is not None:
                self._do(self._on_error, ticket, error)
        if meter.peak > _LARGE_BYTES:
            release_freed_memory()
        self._do(self._stop_running, job, meter.kept, wanted)

    def _hand_over(self, job: _Job, meter: Meter) -> None:
        if (parsed := job.parsed) is None or (ticket := job.ticket) is None:
            return
        decoded, again = self._reader.read(ticket, parsed, meter)
        job.parsed, job.is_handed_over = None, True
        self._do(self._on_decoded, ticket, decoded, again)

    def _stop_running(self, job: _Job, kept: int, wanted: int | None) -> None:
        job.is_running, job.held = False, kept
        self._update(job, wanted)
