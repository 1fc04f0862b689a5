"""Images as RGB arrays."""

import io
import threading
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ..errors import InputError
from .pillow_files import open_image
from .settings import ImageReading, check_limit
from .sources import as_array, is_encoded, open_source

_CHANNEL_COUNTS = (1, 3, 4)
_LOAD_LOCK = threading.Lock()
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: Any) -> np.ndarray:
    """A path, URL, bytes, PIL image, array or tensor as upright `[height, width, 3]` uint8."""
    return read_image(source, ImageReading(reduce_above_pixels=0))


def read_image(source: Any, settings: ImageReading) -> np.ndarray:
    try:
        if isinstance(source, Image.Image):
            check_limit(settings, "pixels", source.width * source.height)
            return _rgb(_loaded(source))
        if is_encoded(source):
            with open_source(source, settings) as file:
                return _decode(file, settings)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise InputError(f"cannot decode the image; it is cut off or damaged: {error}") from error
    array = _channels_last(as_array(source, "a path, URL, bytes, PIL image or array"))
    check_limit(settings, "pixels", array.shape[0] * array.shape[1])
    return _rgb(_from_array(array))


def _decode(file: BinaryIO, settings: ImageReading) -> np.ndarray:
    if (image := open_image(file)) is None:
        raise InputError("it is not an image in a known format, or its header is cut off")
    width, height = image.size
    check_limit(settings, "pixels", width * height)
    if (factor := settings.reduction(width, height)) > 1:
        # A JPEG decodes straight to a half, a quarter or an eighth. Other formats ignore this.
        image.draft(None, (max(1, width // factor), max(1, height // factor)))
        factor //= round(width / image.width)
    image.load()
    return _rgb(image, factor)


def _loaded(image: Image.Image) -> Image.Image:
    """Pillow reads lazily from a shared file position, and several prompts may hold one image."""
    with _LOAD_LOCK:
        try:
            image.load()
            _orientation(image)
        except (AssertionError, AttributeError, ValueError) as error:
            raise InputError("the PIL image's file was closed before it was loaded") from error
    return image


def _orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # Broken metadata does not spoil the picture.
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _rgb(image: Image.Image, reduction: int = 1) -> np.ndarray:
    if 0 in image.size:
        raise InputError("it is empty")
    turn = _TO_UPRIGHT.get(_orientation(image))
    image = _in_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Inks mean little without their profile.
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        with_alpha, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(with_alpha, mask=with_alpha)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if reduction > 1:
        image = image.reduce(reduction)
    return np.asarray(image if turn is None else image.transpose(turn))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper pixels to white."""
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = as_array(image, "an image")
        # A 16-bit image may be so dark that it would fit 8 bits.
        is_deep = image.mode.startswith("I;16") or (image.mode == "I" and pixels.max() > 255)
        grey = _from_array((pixels >> 8 if is_deep else pixels)[:, :, None])
        if (clear := image.info.get("transparency")) is not None:
            return Image.fromarray(
                np.where(pixels == clear, 255, np.asarray(grey)).astype(np.uint8)
            )
        return grey
    return image


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and len(array) == 1:  # A batch of one.
        array = array[0]
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and len(array) in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS:
        raise InputError(f"an array of shape {array.shape} is not a grey, RGB or RGBA image")
    return array


def as_eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    lowest, highest = array.min(), array.max()
    if array.dtype.kind == "f" and lowest > -0.25 and highest < 1.5:
        array = array.clip(0, 1) * 255  # Resizing overshoots the range a little.
    elif array.dtype == np.uint16 and highest > 255:
        array = array >> 8
    elif lowest < 0 or highest > 255:
        raise InputError("pixel values must lie from 0 to 255, or from 0.0 to 1.0, or be uint16")
    return array.round().astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    array = as_eight_bits(array)
    return Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array)
