"""Images as RGB arrays."""

import io
import itertools
import threading
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ..errors import InputError
from .files.pillow_files import damaged, decoding_bytes, open_image
from .meter import Meter
from .settings import ImageReading, check_limit
from .sources import as_array, is_encoded, open_source

WORKING_COPIES = 3
"""Of what is kept of a picture, while it is resized, turned and made an array."""

_CHANNEL_COUNTS = (1, 3, 4)
_DETAIL_SIDE = 2048  # Models that cut a picture into tiles read fine print at this size.
_NEAR_ENOUGH = 1.05  # Half of a 12-megapixel photo is, and decodes several times as fast.
_SMALLEST_TILE_BYTES = 3 * 512**2  # A stage enlarges a smaller picture to about this.
_TILE_SIDE = 1024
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


def read_image(source: Any, settings: ImageReading, meter: Meter | None = None) -> np.ndarray:
    if is_encoded(source):
        meter = meter or Meter()
        with open_source(source, settings) as file, open_image(file, settings, meter) as image:
            if image is None:
                raise InputError("it is not an image in a known format, or its header is cut off")
            return _decode(image, file, settings, meter)
    if isinstance(source, Image.Image):
        check_limit(settings, "pixels", source.width * source.height)
        return as_rgb(_loaded(source))
    array = _channels_last(as_array(source, "a path, URL, bytes, PIL image or array"))
    check_limit(settings, "pixels", array.shape[0] * array.shape[1])
    if array.dtype == np.uint8 and array.shape[2] == 3:
        return array.copy()  # Its owner may change it.
    return as_rgb(_from_array(array))


def _decode(image: Any, file: BinaryIO, settings: ImageReading, meter: Meter) -> np.ndarray:
    stated = width, height = image.size
    factor, side = settings.reduction(width, height), None
    scale = _DETAIL_SIDE / max(width, height, 1)
    is_too_coarse = factor * scale > _NEAR_ENOUGH and scale < 1
    if is_too_coarse and width * height * scale**2 <= settings.reduce_above_pixels:
        side = _DETAIL_SIDE
        while factor * scale > 1:
            factor //= 2
    halved = (-(-width // factor), -(-height // factor))
    if factor > 1:
        # A JPEG decodes straight to a half, a quarter or an eighth. Other formats ignore this.
        image.draft(None, (max(1, width // factor), max(1, height // factor)))
        factor //= round(width / image.width)
    is_large_webp = image.format == "WEBP" and halved != stated and not image.is_animated
    loaded, peak = (6 * width * height,) * 2 if is_large_webp else decoding_bytes(image, stated)
    kept = 3 * (width * height * scale**2 if side else halved[0] * halved[1])
    is_copied = factor > 1 or image.mode != "RGB" or image.has_transparency_data
    afterwards = loaded + 4 * is_copied * halved[0] * halved[1] + WORKING_COPIES * kept
    # The stage's copy of the items before it is not made until all are decoded.
    meter.charge(max(kept, _SMALLEST_TILE_BYTES), max(afterwards, peak - meter.kept / 2))
    if is_large_webp:
        image, factor = _scaled_webp(image, file, halved), 1
    image.load()
    return as_rgb(image, factor, side)


def _scaled_webp(image: Image.Image, file: BinaryIO, size: tuple[int, int]) -> Image.Image:
    """With FFmpeg, which takes a third of the memory that Pillow does."""
    import av

    file.seek(0)
    codec: Any = av.CodecContext.create("webp", "r")
    codec.options = {"max_pixels": str((image.width + 64) * image.height)}
    (frame,) = codec.decode(av.Packet(file.read()))
    form = "rgba" if image.mode == "RGBA" else "rgb24"
    pixels = frame.to_ndarray(format=form, width=size[0], height=size[1], interpolation="AREA")
    scaled = Image.fromarray(pixels)
    scaled.info = image.info
    return scaled


def _loaded(image: Image.Image) -> Image.Image:
    """Pillow reads lazily from a shared file position, and several prompts may hold one image."""
    with _LOAD_LOCK:
        try:
            image.load()
            _orientation(image)
        except (AssertionError, AttributeError, ValueError) as error:
            raise InputError("the PIL image's file was closed before it was loaded") from error
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(error) from error
    return image


def _orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # Broken metadata does not spoil the picture.
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def as_rgb(image: Image.Image, reduction: int = 1, side: int | None = None) -> np.ndarray:
    """Upright, in RGB and on white. It is reduced by a factor, and then to a longest `side`."""
    if 0 in image.size:
        raise InputError("it is empty")
    turn, profile = _TO_UPRIGHT.get(_orientation(image)), image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        image = _in_eight_bits(image)
    if reduction > 1 or image.mode not in ("RGB", "CMYK") or image.has_transparency_data:
        image = _flattened(image, reduction)
    if side:
        width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # Inks mean little without their profile.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    if image.mode == "CMYK":
        image = image.convert("RGB")
    return np.asarray(image if turn is None else image.transpose(turn))


def _flattened(image: Image.Image, reduction: int) -> Image.Image:
    """As RGB or CMYK. It goes tile by tile, so that no copy is made at the full size."""
    mode, step = "CMYK" if image.mode == "CMYK" else "RGB", max(_TILE_SIDE, reduction)
    whole = Image.new(mode, (-(-image.width // reduction), -(-image.height // reduction)))
    for y, x in itertools.product(range(0, image.height, step), range(0, image.width, step)):
        tile = image.crop((x, y, min(x + step, image.width), min(y + step, image.height)))
        if (tile := _in_eight_bits(tile)).has_transparency_data:
            with_alpha, tile = tile.convert("RGBA"), Image.new("RGB", tile.size, "white")
            tile.paste(with_alpha, mask=with_alpha)
        whole.paste(tile.convert(mode).reduce(reduction), (x // reduction, y // reduction))
    return whole


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper pixels to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    pixels = as_array(image, "an image")
    # A 16-bit image may be so dark that it would fit 8 bits.
    is_deep = image.mode.startswith("I;16") or (image.mode == "I" and pixels.max() > 255)
    grey = _from_array((pixels >> 8 if is_deep else pixels)[:, :, None])
    if (clear := image.info.get("transparency")) is not None:
        return Image.fromarray(np.where(pixels == clear, 255, np.asarray(grey)).astype(np.uint8))
    return grey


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
