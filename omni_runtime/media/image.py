"""Images as RGB arrays."""

import threading
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError
from .sources import as_array, is_encoded, open_source

_CHANNEL_COUNTS = (1, 3, 4)
_LOAD_LOCK = threading.Lock()


def load_image(source: Any) -> np.ndarray:
    """A path, URL, bytes, PIL image, array or tensor as upright `[height, width, 3]` uint8."""
    try:
        if isinstance(source, Image.Image):
            return _rgb(_loaded(source))
        if is_encoded(source):
            with open_source(source) as file:
                return _rgb(Image.open(file))
    except UnidentifiedImageError as error:
        raise InputError("it is not an image in a known format") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot decode the image: {error}") from error
    return _rgb(_from_array(as_array(source, "a path, URL, bytes, PIL image or array")))


def _loaded(image: Image.Image) -> Image.Image:
    """Pillow reads lazily from a shared file position, and several prompts may hold one image."""
    with _LOAD_LOCK:
        try:
            image.load()
        except (AssertionError, AttributeError, ValueError) as error:
            raise InputError("the PIL image's file was closed before it was loaded") from error
    return image


def _rgb(image: Image.Image) -> np.ndarray:
    if 0 in image.size:
        raise InputError("it is empty")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS:
        if array.shape[0] in _CHANNEL_COUNTS:
            array = array.transpose(1, 2, 0)
    elif array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS:
        raise InputError(f"an array of shape {array.shape} is not a grey, RGB or RGBA image")
    if array.dtype != np.uint8:
        if array.dtype.kind == "f" and array.min() > -0.25 and array.max() < 1.5:
            array = array.clip(0, 1) * 255  # Resizing overshoots the range a little.
        if array.min() < 0 or array.max() > 255:
            raise InputError("pixel values must lie from 0 to 255, or from 0.0 to 1.0")
        array = array.round().astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array)
