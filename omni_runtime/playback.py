"""How much audio a listener has in hand, so that a stage can serve the neediest first."""

import time
from dataclasses import dataclass

_START_BEFORE_S = 0.5


@dataclass
class Playback:
    replayed_s: float = 0.0
    """This much of what is still to come was delivered before, and adds nothing."""
    due: float = 0.0
    """When, on the monotonic clock, what was sent so far runs out. 0 before the first sound."""

    def add(self, seconds: float) -> None:
        repeated = min(seconds, self.replayed_s)
        self.replayed_s -= repeated
        self.due = max(self.due, time.monotonic()) + seconds - repeated

    @property
    def seconds_in_hand(self) -> float:
        return max(0.0, self.due - time.monotonic())

    @property
    def rank(self) -> float:
        """Lowest first. A stream that has not begun comes after one that is about to break off."""
        return self.due or time.monotonic() + _START_BEFORE_S
