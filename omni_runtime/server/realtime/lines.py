"""What a server's calls share: their number, and its stop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ApiError

_IMAGES_AT_ONCE = 4


class Lines:
    def __init__(self, most: int) -> None:
        self._most, self.num_open = most, 0
        self.image_turns = asyncio.Semaphore(_IMAGES_AT_ONCE)
        """An image is decoded to check it, which can take far more memory than its file."""
        self.draining = asyncio.Event()
        """Each call ends after the reply that it owes."""
        self.stopped = asyncio.Event()

    @contextmanager
    def take(self) -> Iterator[None]:
        if self.draining.is_set():
            raise shutting_down()
        if self.num_open >= self._most:
            problem = f"the server is at its limit of {self._most} calls (--max-calls)"
            raise ApiError(f"{problem}; try again shortly", status=429, code="too_many_calls")
        self.num_open += 1
        try:
            yield
        finally:
            self.num_open -= 1


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="shutting_down")
