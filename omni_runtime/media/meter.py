"""Counts the memory that one request's files take, before they take it."""

import math
from collections.abc import Callable

from ..errors import InputError


class StopDecoding(BaseException):
    """Not an `Exception`, as those that come out of a decoder are taken for damage."""


class Meter:
    """`claim` is told each new total, and may raise `StopDecoding`."""

    def __init__(
        self, limit: float = math.inf, claim: Callable[[int], None] = lambda total: None
    ) -> None:
        self.limit, self._claim = limit, claim
        self.kept = self.peak = self._pending = 0
        self.wanted = 0.0
        """The most room that an item has asked for, before it made do with less."""
        self.copies = 2
        """Of what is kept: the caller's process has one for a replay, and the stage gets one."""

    def has_room(self, amount: float) -> bool:
        self.wanted = max(self.wanted, amount)
        return self.kept + amount <= self.limit

    def charge(self, kept: float, working: float = 0) -> None:
        """All that the present item will keep, and what it needs besides while it is decoded."""
        self._pending = self.copies * math.ceil(kept)
        if (total := self.kept + self._pending + math.ceil(working)) > self.limit:
            subject = "with the items before it, it takes" if self.kept else "it takes"
            raise InputError(
                f"{subject} {total:,} bytes or more to decode, and the limit for a request is "
                f"{self.limit:,} (media_io_kwargs.max_decoded_bytes)"
            )
        self.peak = max(self.peak, total)
        self._claim(total)

    def settle(self) -> None:
        """The present item is done."""
        self.kept, self._pending = self.kept + self._pending, 0


class Estimate(Meter):
    """Stops each reader at its first charge, which comes from the header."""

    def charge(self, kept: float, working: float = 0) -> None:
        super().charge(kept, working)
        raise StopDecoding
