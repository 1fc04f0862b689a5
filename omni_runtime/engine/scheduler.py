"""Chooses each step's tokens and hands out cache pages. It runs no model."""

from collections import deque
from dataclasses import dataclass

from .cache.page_keys import page_keys
from .cache.pages import PagePool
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
    """First come, first served. When pages run out, the newest request is recomputed later.

    `max_kept_pages` turns the prefix cache on: full pages are shared, and that many may stay
    after their last use.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        max_seqs: int,
        max_tokens: int,
        max_cross_rows: int = 0,
        max_kept_pages: int | None = None,
    ) -> None:
        self.num_pages, self.max_cross_rows = num_pages, max_cross_rows
        self._page_size = page_size
        self._max_seqs = min(max_seqs, max_tokens)
        self._max_tokens = self._token_limit = max_tokens
        self._steps_until_growing = 0
        self._pool = PagePool(num_pages, max_kept_pages or 0)
        self._shares_pages = max_kept_pages is not None
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0

    @property
    def num_free_pages(self) -> int:
        """Those that no sequence holds, whether or not the prefix cache keeps their content."""
        return self._pool.num_free

    def prepare(self, sequence: Sequence) -> None:
        """Hash a prompt ahead of `add`, on any thread, so that large media hold up no step."""
        if self._shares_pages:
            page_keys(sequence, sequence.first_needed // self._page_size, self._page_size)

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
        if self._shares_pages:
            for sequence in self.running:
                self._publish(sequence)
            for sequence in self.running:
                if sequence.num_uncached > 1:
                    self._reuse(sequence)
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
            self._reuse(newcomer)
            self._reserve(newcomer)
            self.running.append(newcomer)
            demand += newcomer.num_uncached
        return self._fill_step()

    def _fill_step(self) -> list[Slice]:
        """Live replies go first, so that a long prompt cannot interrupt their speech."""
        slices: list[Slice] = []
        budget = self._token_limit
        coming: set[bytes] = set()
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_uncached > 1):
            if not (length := min(sequence.num_uncached, budget)) or len(slices) == self._max_seqs:
                continue
            start = sequence.num_cached
            if self._shares_pages and length > 1:
                keys = self._reusable_keys(sequence)
                if keys and keys[0] in coming:
                    continue  # Another prompt computes this page now, and the next step shares it.
                coming.update(keys[: length // self._page_size])
            slices.append(Slice(sequence, start, start + length))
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
        if sum(s.num_cross_rows for s in (*others, sequence)) > self.max_cross_rows:
            return False
        if (short := self._pages_short(sequence)) <= self.num_free_pages:
            return True
        found = self._pool.find(self._reusable_keys(sequence))
        taken = set(found).union(*(other.pages for other in others))
        return len(taken) + short - len(found) <= self.num_pages

    def _pages_short(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self._page_size) - len(sequence.pages)

    def _reserve(self, sequence: Sequence) -> bool:
        needed = self._pages_short(sequence)
        if needed > self.num_free_pages:
            return False
        sequence.pages += [self._pool.take() for _ in range(needed)]
        return True

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that it has yet to compute and could do without computing."""
        if not self._shares_pages:
            return []
        size = self._page_size
        count = sequence.first_needed // size
        return page_keys(sequence, count, size)[sequence.num_cached // size : count]

    def _reuse(self, sequence: Sequence) -> None:
        """Skip ahead over pages that exist already, giving up any that it had in their place."""
        if not (found := self._pool.find(self._reusable_keys(sequence))):
            return
        first = sequence.num_cached // self._page_size
        for page in found:
            self._pool.share(page)
        for page in sequence.pages[first : first + len(found)]:
            self._pool.release(page)
        sequence.pages[first : first + len(found)] = found
        sequence.num_cached = (first + len(found)) * self._page_size
        if (skipped := sequence.num_cached - sequence.num_reported) > 0:
            sequence.num_reused += skipped
            sequence.num_reported = sequence.num_cached

    def _publish(self, sequence: Sequence) -> None:
        # The last token's position may be computed again, when a prompt in pieces ends.
        count = min(sequence.num_cached, len(sequence.token_ids) - 1) // self._page_size
        if count > sequence.num_published and sequence.is_finite:
            keys = page_keys(sequence, count, self._page_size)
            for index in range(sequence.num_published, count):
                self._pool.publish(sequence.pages[index], keys[index])
            sequence.num_published = count

    def _preempt(self) -> Sequence:
        """The newest of the held sequences, or else the newest of all."""
        victim = max(reversed(self.running), key=lambda sequence: sequence.held)
        self.running.remove(victim)
        self._release(victim)
        self.waiting.appendleft(victim)
        self.num_preemptions += 1
        return victim

    def _release(self, sequence: Sequence) -> None:
        if self._shares_pages:
            sequence.num_published = 0  # A page that had a twin may be the only one by now.
            self._publish(sequence)
        # From the end, which is then evicted first: a page is no use without those before it.
        for index in reversed(range(len(sequence.pages))):
            self._pool.release(sequence.pages[index])
            if index < sequence.num_published:
                self._pool.refresh(sequence.page_keys[index])
        sequence.pages, sequence.cross_cache = [], {}
        sequence.num_cached = sequence.num_published = 0
