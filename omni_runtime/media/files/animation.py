"""The chosen frames of a GIF, or of an animated PNG, WebP or AVIF."""

from typing import Any

import numpy as np

from ..image import as_rgb
from .frame_choice import FrameChoice

# As in a browser, a frame with no delay to speak of is shown for a tenth of a second.
_SHORTEST_DELAY_MS, _USUAL_DELAY_MS = 11, 100
_BYTES_PER_PIXEL = 20  # The canvas, the one before it, and their copies.


def read_animation(image: Any, choice: FrameChoice) -> tuple[np.ndarray, list[float], float]:
    """The frames, their times and the duration."""
    # An animated PNG may begin with a still for the programs that cannot play it.
    numbers = range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
    width, height = image.size
    working = _BYTES_PER_PIXEL * width * height + 32 * (width + height + len(numbers))
    delays = np.array([_delay(image)])
    count = choice.count(len(numbers), delays[0] * len(numbers))
    choice.charge(count, choice.fit(count, image.size, working), working)
    # A frame's delay is known once it is decoded. Most have the same, and then one pass does.
    delays, played = delays.repeat(len(numbers)), np.zeros(0)
    pixels = np.zeros(0)
    while True:
        times, duration = (np.cumsum(delays) - delays).round(6), float(delays.sum())
        if np.array_equal(chosen := choice.among(times, duration), played):
            return pixels, times[chosen].tolist(), duration
        factor = choice.reduction(len(chosen), (width, height), working)
        places, played, pixels = {index: n for n, index in enumerate(chosen)}, chosen, np.zeros(0)
        for index, number in enumerate(numbers):
            choice.charge(len(chosen), (width // factor, height // factor), working)
            image.seek(number)
            image.load()
            delays[index] = _delay(image)
            if index in places:
                is_grown = image.size != (width, height)  # A GIF's frame may jut out.
                frame = as_rgb(image.crop((0, 0, width, height)) if is_grown else image, factor)
                if not pixels.size:
                    pixels = np.empty((len(chosen), *frame.shape), np.uint8)
                pixels[places[index]] = frame


def _delay(image: Any) -> float:
    delay = image.info.get("duration") or 0
    return (delay if delay >= _SHORTEST_DELAY_MS else _USUAL_DELAY_MS) / 1000
