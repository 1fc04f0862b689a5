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

    Not for several threads at once.
    """

    def __init__(self, total: int) -> None:
        self._total = total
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
        free, unwanted = self._total - later, math.inf
        for share in self._line:
            later -= share.held
            if (wanted := share.wanted) is None:
                continue
            if wanted <= min(free, unwanted) or not wanted:
                share.held, share.wanted = wanted, None
                free, unwanted = free - wanted, unwanted - wanted
                granted.append(share)
            else:
                unwanted = min(unwanted, self._total - wanted - later)
        return granted

    @property
    def held(self) -> int:
        return sum(share.held for share in self._line)
