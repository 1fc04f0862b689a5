"""Which of a video's frames to keep, at what size, and which packets must be decoded."""

from dataclasses import dataclass

import numpy as np

from ..image import WORKING_COPIES
from ..meter import Meter
from ..settings import VideoReading, check_limit

_FEWEST_FITTED_PIXELS = 200_000  # Models see a frame at about this size.


@dataclass(frozen=True)
class FrameChoice:
    """How many frames are kept, and how large."""

    settings: VideoReading
    meter: Meter
    sound_bytes: float = 0
    """What the sound track will take, once the picture's decoder is gone."""

    def count(self, num_frames: int, duration: float) -> int:
        count, fps = min(self.settings.num_frames, num_frames), self.settings.fps
        return max(1, count if fps is None else min(count, round(duration * fps)))

    def among(self, times: np.ndarray, duration: float) -> np.ndarray:
        check_limit(self.settings, "seconds", duration)
        chosen = spread_over_time(times, self.count(len(times), duration))
        check_limit(self.settings, "frames", len(chosen))
        return chosen

    def reduction(self, count: int, size: tuple[int, int], working: float) -> int:
        """The settings' factor, or a larger one if the request has no room for these frames."""
        check_limit(self.settings, "pixels", pixels := size[0] * size[1])
        factor = self.settings.reduction(*size)
        besides = max(self.sound_bytes, 2 * working)  # The decoder's part may grow.
        unreduced = 3 * (self.meter.copies * count + WORKING_COPIES) * pixels
        while (
            self.settings.reduce_above_pixels
            and not self.meter.has_room(unreduced / factor**2 + besides)
            and pixels / (2 * factor) ** 2 >= _FEWEST_FITTED_PIXELS
        ):
            factor *= 2
        return factor

    def fit(self, count: int, size: tuple[int, int], working: float) -> tuple[int, int]:
        factor = self.reduction(count, size, working)
        return max(1, size[0] // factor), max(1, size[1] // factor)

    def charge(self, count: int, size: tuple[int, int], working: float) -> None:
        each = 3 * size[0] * size[1]
        self.meter.charge(count * each, max(self.sound_bytes, working + WORKING_COPIES * each))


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
