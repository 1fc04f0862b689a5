"""The memory that all requests share for their decoded media."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Share:
    held: int = 0
    wanted: int | None = None
    """What it waits for. It holds nothing meanwhile, so no two can wait for each other."""


class MediaBudget:
    """First come, first served: a share goes ahead only into room that no earlier one waits for.

    A `small` one also passes those that cannot start yet anyway, for what earlier ones hold.
    Not for several threads at once.
    """

    def __init__(self, total: int, small: int = 0) -> None:
        self._total, self._small = total, small
        self._line: dict[Share, None] = {}

    def join(self, share: Share) -> None:
        self._line[share] = None

    def leave(self, share: Share) -> None:
        self._line.pop(share, None)
        share.held, share.wanted = 0, None

    def grow(self, share: Share, amount: int) -> None:
        """At once or not at all."""
        room, later = self._total - self.held, self.held
        for other in self._line:
            if other is share:
                break
            later -= other.held
            if other.wanted is not None:
                room = min(room, self._total - other.wanted - later)
        if amount - share.held <= room:
            share.held = amount

    def grant(self) -> list[Share]:
        """The shares whose wait is over."""
        granted, later = [], self.held
        free, for_large, for_small = self._total - later, math.inf, math.inf
        for share in self._line:
            later -= share.held
            if (wanted := share.wanted) is None:
                continue
            if wanted <= min(free, for_small if wanted <= self._small else for_large) or not wanted:
                share.held, share.wanted = wanted, None
                free, for_large, for_small = free - wanted, for_large - wanted, for_small - wanted
                granted.append(share)
                continue
            for_large = min(for_large, unwanted := self._total - wanted - later)
            if wanted <= free + later:
                for_small = min(for_small, unwanted)
        return granted

    @property
    def held(self) -> int:
        return sum(share.held for share in self._line)
