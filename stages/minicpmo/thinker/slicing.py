"""An image as views of about 448 x 448 pixels: an overview, then the tiles of a grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..config import ImageConfig

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class Slicing:
    overview: Size
    columns: int = 0
    rows: int = 0
    tile: Size = (0, 0)

    def views(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        image = Image.fromarray(pixels)
        yield np.asarray(image.resize(self.overview, Image.Resampling.BICUBIC))
        if self.rows:
            size = (self.tile[0] * self.columns, self.tile[1] * self.rows)
            grid = np.asarray(image.resize(size, Image.Resampling.BICUBIC))
            for strip in np.vsplit(grid, self.rows):
                yield from np.hsplit(strip, self.columns)


def plan_slicing(width: int, height: int, max_slices: int, config: ImageConfig) -> Slicing:
    overview = _fit(width, height, config)
    wanted = min(math.ceil(width * height / config.scale_resolution**2), max_slices)
    if wanted <= 1:
        return Slicing(overview)
    grids = [
        (columns, count // columns)
        for count in range(max(wanted - 1, 2), min(wanted + 1, max_slices) + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]
    shape = math.log(width / height)
    columns, rows = min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])))
    tile = _fit(_snap(width, columns) / columns, _snap(height, rows) / rows, config)
    return Slicing(overview, columns, rows, tile)


def _snap(length: float, multiple: int) -> int:
    return max(round(length / multiple), 1) * multiple


def _fit(width: float, height: float, config: ImageConfig) -> Size:
    """The size with this shape and the encoder's area, in whole patches."""
    ratio = width / height
    new_height = int(config.scale_resolution / math.sqrt(ratio))
    # The bound keeps a line one pixel wide from becoming tens of thousands of patches.
    longest = config.scale_resolution**2 // config.patch_size
    sides = (min(side, longest) for side in (int(new_height * ratio), new_height))
    fitted_width, fitted_height = (_snap(side, config.patch_size) for side in sides)
    return fitted_width, fitted_height
