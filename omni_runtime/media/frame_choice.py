"""Which of a video's frames to keep, and which packets must be decoded to get them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Packets:
    """A picture track's packets, in the file's order."""

    stamps: np.ndarray
    is_key: np.ndarray
    is_shown: np.ndarray
    """False for those that an edit cut away, but that later frames are built on."""

    def needed_for(self, wanted: np.ndarray) -> np.ndarray:
        """A mask: for each wanted stamp, the packets from its key frame up to its own."""
        needed = np.zeros(len(self.stamps), bool)
        for index in np.flatnonzero(np.isin(self.stamps, wanted)):
            # A frame that is shown before its own key frame also needs the group before that.
            usable = self.is_key[: index + 1] & (self.stamps[: index + 1] <= self.stamps[index])
            needed[np.flatnonzero(usable).max(initial=0) : index + 1] = True
        return needed


def spread_over_time(times: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` different frames, those on screen at evenly spaced moments."""
    if count >= len(times):
        return np.arange(len(times))
    moments = np.linspace(times[0], times[-1], count) + np.diff(times).min() / 2
    on_screen = np.searchsorted(times, moments, side="right") - 1
    # Where one frame fills several moments, its successors take the later ones.
    steps = np.arange(count)
    return np.minimum(np.maximum.accumulate(on_screen - steps), len(times) - count) + steps
