"""Chooses each step's tokens and hands out cache pages. It works on integers alone."""

import heapq
from collections import deque
from dataclasses import dataclass

from .sequence import Sequence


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
        self._max_tokens = max_tokens
        # A heap: reusing the lowest pages keeps the rest of a CPU cache out of resident memory.
        self._free_pages = list(range(num_pages))
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def has_work(self) -> bool:
        return any(sequence.num_uncached for sequence in self.running) or self._can_admit()

    def schedule(self) -> list[Slice]:
        # A sequence owns pages for all its known tokens, so a prompt never stalls half done.
        # Preemption pops from the list's end, which this loop then never reaches.
        for sequence in self.running:
            while not self._reserve(sequence):
                if self._preempt_newest() is sequence:
                    break
        demand = sum(sequence.num_uncached for sequence in self.running)
        while demand < self._max_tokens and self._can_admit():
            sequence = self.waiting.popleft()
            self._reserve(sequence)
            self.running.append(sequence)
            demand += sequence.num_uncached

        # Live replies go first, so that a long prompt cannot interrupt their speech.
        slices, budget = [], self._max_tokens
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_uncached > 1):
            if length := min(sequence.num_uncached, budget):
                slices.append(Slice(sequence, sequence.num_cached, sequence.num_cached + length))
                budget -= length
        return slices

    def _can_admit(self) -> bool:
        return (
            bool(self.waiting)
            and len(self.running) < self._max_seqs
            and self._pages_short(self.waiting[0]) <= self.num_free_pages
            and sum(s.num_cross_rows for s in (*self.running, self.waiting[0]))
            <= self.max_cross_rows
        )

    def _pages_short(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self._page_size) - len(sequence.pages)

    def _reserve(self, sequence: Sequence) -> bool:
        needed = self._pages_short(sequence)
        if needed > self.num_free_pages:
            return False
        sequence.pages += [heapq.heappop(self._free_pages) for _ in range(needed)]
        return True

    def _preempt_newest(self) -> Sequence:
        victim = self.running.pop()
        self._release(victim)
        self.waiting.appendleft(victim)
        self.num_preemptions += 1
        return victim

    def _release(self, sequence: Sequence) -> None:
        for page in sequence.pages:
            heapq.heappush(self._free_pages, page)
        sequence.pages, sequence.cross_cache = [], {}
        sequence.num_cached = 0
