"""The memory that all requests' bodies and fetched media share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ..errors import ApiError
from ..settings import ServerSettings

FREE_BYTES = 2**18
"""Each request has so many of its own, so a small one never waits."""

_STEP_BYTES = 2**18  # A whole file at once would never get in between others' small pieces.
_TICK_S = 0.1
# While others wait for its room, a request must come in at this pace, or be this far behind.
_BYTES_PER_S, _MOST_LAG_S = 1_000_000, 5


class Budget:
    """Bytes are charged as they come, so a client that sends little holds little."""

    def __init__(self, settings: ServerSettings) -> None:
        self.request_limit = settings.max_request_bytes
        self.limit = settings.total_request_bytes or 4 * self.request_limit
        self.held = self.held_by_incomplete = self.num_waiting = 0
        self.freed = asyncio.Event()

    def allows(self, count: int, held_by_asker: int) -> bool:
        """Whoever was last given bytes can always grow to the full size of a request, once the
        complete ones have gone. So requests that are half received cannot all wait for each other.
        """
        others = self.held_by_incomplete - held_by_asker
        return self.held + count <= self.limit and others + self.request_limit <= self.limit


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size, self.is_complete = 0, False
        self._held = self._num_waiting = 0

    def check_size(self, size: int) -> None:
        if size > (limit := self._budget.request_limit):
            problem = f"the body and its media are over the limit of {limit:,} bytes"
            raise ApiError(f"{problem} (--max-request-bytes)", None, 413, "request_too_large")

    async def take(self, count: int) -> None:
        """Waits until there is room for them."""
        budget = self._budget
        self.size += count
        self.check_size(self.size)
        while (step := min(self.size - FREE_BYTES - self._held, _STEP_BYTES)) > 0:
            if self.is_complete:  # A download that is being given up, as another has failed.
                return
            if budget.allows(step, self._held):
                self._held += step
                budget.held += step
                budget.held_by_incomplete += step
            else:
                await self._wait()

    async def _wait(self) -> None:
        self._num_waiting += 1
        self._budget.num_waiting += 1
        try:
            self._budget.freed.clear()
            await self._budget.freed.wait()
        finally:
            self._num_waiting -= 1
            self._budget.num_waiting -= 1

    def complete(self) -> None:
        """It takes no more."""
        if not self.is_complete and self._held:
            self._budget.held_by_incomplete -= self._held
            self._budget.freed.set()
        self.is_complete = True

    def release(self) -> None:
        self.complete()
        if self._held:
            self._budget.held -= self._held
            self._held = 0
            self._budget.freed.set()

    @asynccontextmanager
    async def arriving(
        self, seconds: Callable[[], float], late: Callable[[], Exception]
    ) -> AsyncIterator[None]:
        """Raises `late()` after so many seconds. Time spent waiting for room does not count."""
        loop, spent, lag, seen = asyncio.get_running_loop(), 0.0, 0.0, self.size
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal spent, lag, seen, timer
            if not self._num_waiting:
                spent += _TICK_S
                lag += _TICK_S if self._held and self._budget.num_waiting else -lag
            lag, seen = max(0.0, lag - (self.size - seen) / _BYTES_PER_S), self.size
            if spent >= seconds() or lag > _MOST_LAG_S:
                limit.reschedule(0)
            else:
                timer = loop.call_later(_TICK_S, tick)

        timer = loop.call_later(_TICK_S, tick)
        try:
            async with asyncio.timeout(None) as limit:
                yield
        except TimeoutError:
            if lag <= _MOST_LAG_S:
                raise late() from None
            raise ApiError(
                f"the request came in at under {_BYTES_PER_S:,} bytes a second while others "
                "waited for its memory (--total-request-bytes); try again",
                status=408,
            ) from None
        finally:
            timer.cancel()
