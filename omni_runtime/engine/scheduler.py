"""Chooses each step's tokens and hands out cache pages. It works on integers alone."""

import heapq
from collections import deque
from dataclasses import dataclass

from .sequence import Sequence

_STEPS_BEFORE_GROWING = 200


@dataclass(frozen=True)
class Slice:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class Scheduler:
    """First come, first served. When pages run out, the newest request is recomputed later."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        max_seqs: int,
        max_tokens: int,
        max_cross_rows: int = 0,
    ) -> None:
        self.num_pages, self.max_cross_rows = num_pages, max_cross_rows
        self._page_size = page_size
        self._max_seqs = min(max_seqs, max_tokens)
        self._max_tokens = self._token_limit = max_tokens
        self._steps_until_growing = 0
        # A heap: reusing the lowest pages keeps the rest of a CPU cache out of resident memory.
        self._free_pages = list(range(num_pages))
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def add(self, sequence: Sequence) -> None:
        """One that is being replayed goes first, as its listener is in mid-sentence."""
        (self.waiting.appendleft if sequence.forced_ids else self.waiting.append)(sequence)

    def shrink(self, num_tokens: int) -> None:
        """A step of this size did not fit in memory. Steps grow back in time."""
        self._token_limit = max(1, num_tokens // 2)
        self._steps_until_growing = _STEPS_BEFORE_GROWING

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def has_work(self) -> bool:
        return any(sequence.num_uncached for sequence in self.running) or bool(self._admissible())

    def schedule(self) -> list[Slice]:
        self._grow_back()
        # A sequence owns pages for all its known tokens, so a prompt never stalls half done.
        for sequence in [sequence for sequence in self.running if not sequence.held]:
            while self._pages_short(sequence) and sequence in self.running:
                if not self._reserve(sequence):
                    self._preempt()
        demand = sum(sequence.num_uncached for sequence in self.running)
        while demand < self._token_limit and (newcomer := self._admissible()):
            self.waiting.remove(newcomer)
            while not self._fits_beside(newcomer, self.running):
                self._preempt()
            self._reserve(newcomer)
            self.running.append(newcomer)
            demand += newcomer.num_uncached

        # Live replies go first, so that a long prompt cannot interrupt their speech.
        slices: list[Slice] = []
        budget = self._token_limit
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_uncached > 1):
            if (length := min(sequence.num_uncached, budget)) and len(slices) < self._max_seqs:
                slices.append(Slice(sequence, sequence.num_cached, sequence.num_cached + length))
                budget -= length
        return slices

    def _grow_back(self) -> None:
        self._steps_until_growing -= 1
        if self._steps_until_growing < 0:
            self._token_limit = min(self._max_tokens, 2 * self._token_limit)
            self._steps_until_growing = _STEPS_BEFORE_GROWING

    def _admissible(self) -> Sequence | None:
        """The next in line, if it fits once the held sequences have made way."""
        first = next((sequence for sequence in self.waiting if not sequence.held), None)
        if first is None:
            return None
        active = [sequence for sequence in self.running if not sequence.held]
        return first if len(active) < self._max_seqs and self._fits_beside(first, active) else None

    def _fits_beside(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """`others` are some of those that run; the rest count as gone."""
        leaving = sum(len(s.pages) for s in self.running) - sum(len(s.pages) for s in others)
        return (
            self._pages_short(sequence) <= self.num_free_pages + leaving
            and sum(s.num_cross_rows for s in (*others, sequence)) <= self.max_cross_rows
        )

    def _pages_short(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self._page_size) - len(sequence.pages)

    def _reserve(self, sequence: Sequence) -> bool:
        needed = self._pages_short(sequence)
        if needed > self.num_free_pages:
            return False
        sequence.pages += [heapq.heappop(self._free_pages) for _ in range(needed)]
        return True

    def _preempt(self) -> None:
        """The newest of the held sequences, or else the newest of all."""
        victim = max(reversed(self.running), key=lambda sequence: sequence.held)
        self.running.remove(victim)
        self._release(victim)
        self.waiting.appendleft(victim)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        for page in sequence.pages:
            heapq.heappush(self._free_pages, page)
        sequence.pages, sequence.cross_cache = [], {}
        sequence.num_cached = 0
