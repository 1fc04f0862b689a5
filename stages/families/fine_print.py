"""Finds print in a picture without a model, as only that is worth a dozen tiles.

Print is told from fur, grass or gravel by its paper: thin, sharp strokes side by side, on a ground
of one shade, with a clear gap above or below them. A false alarm costs time, and a miss costs the
words, so the limits are generous.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

# A patch holds a few letters of type that is 8 to 30 pixels high.
_PATCH_HEIGHT, _PATCH_WIDTH = 32, 48
_LEAST_CONTRAST = 28
_GROUND_WITHIN, _INK_BEYOND = 0.15, 0.4  # Shares of a patch's contrast.
_LEAST_GROUND, _LEAST_BUSY = 0.55, 0.6
_LEAST_STROKES, _LEAST_LINE_ROWS, _LEAST_GAP_ROWS = 4, 4, 3
_LEAST_PATCHES, _LEAST_PATCHES_TO_ENLARGE = 2, 8
_LEGIBLE_HEIGHT = 14  # Of a line in type of about 18 pixels.


def legible_edge(pixels: np.ndarray, plain_edge: int, closest_edge: int) -> float:
    """The longer side at which its print is legible; 0 if it has none that is small.

    That is its own size, or more if the letters are tiny: the encoder sums up a square of 64
    pixels in one token, and confuses the digits of several words there.
    """
    grey = Image.fromarray(pixels).convert("L")
    grey.thumbnail((closest_edge, closest_edge), Image.Resampling.HAMMING)
    own_edge = max(grey.size)
    heights = _line_heights(np.asarray(grey))
    if len(heights) >= _LEAST_PATCHES_TO_ENLARGE:
        whole_line = float(np.quantile(heights, 0.75))  # Many patches hold only a part of one.
        return own_edge * max(1.0, _LEGIBLE_HEIGHT / whole_line)
    while len(heights) < _LEAST_PATCHES and max(grey.size) > 2 * plain_edge:
        grey = grey.reduce(2)
        heights = _line_heights(np.asarray(grey))
    return own_edge if len(heights) >= _LEAST_PATCHES else 0


def _line_heights(grey: np.ndarray) -> np.ndarray:
    """For each patch that holds print, the height of its tallest line in pixels."""
    shape = (_PATCH_HEIGHT, _PATCH_WIDTH)
    if grey.shape[0] < _PATCH_HEIGHT or grey.shape[1] < _PATCH_WIDTH:
        grey = np.pad(grey, [(0, max(0, n)) for n in np.subtract(shape, grey.shape)], "edge")
    # They overlap by half, so that some patch holds each line whole.
    patches = sliding_window_view(grey, shape)[:: _PATCH_HEIGHT // 2, ::_PATCH_WIDTH]
    flat = patches.reshape(-1, _PATCH_HEIGHT * _PATCH_WIDTH)
    flat = flat[np.ptp(flat, axis=1) >= _LEAST_CONTRAST].astype(np.int16)
    if not len(flat):
        return np.zeros(0)
    away = np.abs(flat - np.median(flat[:, ::5], axis=1, keepdims=True).astype(np.int16))
    contrast = away.max(1, keepdims=True)
    on_paper = (away <= (_GROUND_WITHIN * contrast).astype(np.int16)).mean(1) >= _LEAST_GROUND
    on_paper &= contrast[:, 0] >= _LEAST_CONTRAST
    ink = (away[on_paper] > _INK_BEYOND * contrast[on_paper]).reshape(-1, *shape)
    ink &= ~(ink.all(1, keepdims=True) | ink.all(2, keepdims=True))  # The rules of a table.
    strokes, inked_rows = (ink[:, :, 1:] & ~ink[:, :, :-1]).sum(2), ink.any(2).sum(1)
    is_line = (strokes >= _LEAST_STROKES).sum(1) >= _LEAST_LINE_ROWS
    is_busy = (strokes >= _LEAST_STROKES - 1).sum(1) >= _LEAST_BUSY * inked_rows
    has_gap = inked_rows <= _PATCH_HEIGHT - _LEAST_GAP_ROWS
    inked, rows = ink[is_line & is_busy & has_gap].any(2), np.arange(_PATCH_HEIGHT)
    return (rows - np.maximum.accumulate(np.where(inked, -1, rows), axis=1)).max(1)
