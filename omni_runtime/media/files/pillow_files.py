"""Opens image files with Pillow, by their content alone, and says what decoding them takes."""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, BinaryIO

from PIL import Image

from ...errors import InputError
from ..meter import Meter
from ..settings import ImageReading, VideoReading, check_limit
from .losses import mp4_boxes, read_at

ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
# Pillow would hand the first two to another program, and cannot read the pixels of the others.
_REFUSED_FORMATS = ("EPS", "WMF", "MPEG", "BUFR", "GRIB", "HDF5")
# At its peak a decoder holds this many times Pillow's own image, as measured.
_COPIES = {"PNG": 1, "GIF": 2, "BMP": 1, "JPEG": 1, "MPO": 1, "TIFF": 2, "WEBP": 4, "JPEG2000": 6}
_USUAL_COPIES, _FEWEST_HEIF_COPIES = 4, 2.4

_size_check: ContextVar[Callable[[int], None] | None] = ContextVar("size_check", default=None)


@contextmanager
def open_image(
    file: BinaryIO, settings: ImageReading | VideoReading, meter: Meter, only_animated: bool = False
) -> Iterator[Any]:
    """From the header alone; None if it is no image.

    Unlike `Image.open`, it leaves the limit on pixels to us. Pillow's is too low for some phones.
    """
    stated = 0

    def check_size(pixels: int) -> None:
        if pixels > stated:
            check_limit(settings, "pixels", pixels)
            meter.charge(3 * pixels, 4 * _USUAL_COPIES * pixels)

    token = _size_check.set(check_size)
    try:
        if (image := _open(file, only_animated)) is not None:
            stated = image.width * image.height
            check_limit(settings, "pixels", stated)
        yield image
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise damaged(error) from error
    finally:
        _size_check.reset(token)


def damaged(error: Exception) -> InputError:
    return InputError(f"cannot decode the image; it is cut off or damaged: {error}")


def _open(file: BinaryIO, only_animated: bool) -> Any:
    prefix = read_at(file, 0, 16)
    if prefix[4:8] == b"ftyp" and not only_animated:
        _check_heif_names(file)
    for name in _format_names():
        factory, accepts = Image.OPEN[name]
        if only_animated and name not in ANIMATED_FORMATS:
            continue
        # With these, a format says that the file is not of its kind.
        with suppress(SyntaxError, IndexError, TypeError, struct.error):
            if accepts is None or ((fits := accepts(prefix)) and not isinstance(fits, str)):
                file.seek(0)
                return factory(file, "")
    return None


@functools.cache
def _format_names() -> list[str]:
    import pi_heif

    Image.init()
    pi_heif.register_heif_opener()
    _hear_of_sizes()
    names = sorted(set(Image.ID) - set(_REFUSED_FORMATS), key=Image.ID.index)
    # Formats without a signature are tried last.
    return sorted(names, key=lambda name: Image.OPEN[name][1] is None)


def _hear_of_sizes() -> None:
    """An icon, or a GIF's frame, may be larger than its header says. Pillow checks each such size
    against a limit for the whole process. Inside `open_image`, and only there, ours replaces it.
    """
    pillows = Image._decompression_bomb_check

    def check(size: tuple[int, int], *args: Any, **options: Any) -> None:
        if (ours := _size_check.get()) is None:
            pillows(size, *args, **options)
        elif not options.get("error_only"):  # With that, it is the header's own size.
            ours(size[0] * size[1])

    Image._decompression_bomb_check = check


def decoding_bytes(image: Any, stated_size: tuple[int, int]) -> tuple[float, float]:
    """The loaded image's, and the decoder's at its peak. `stated_size` is before any `draft`."""
    depth = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    copies: float = _COPIES.get(image.format, _USUAL_COPIES)
    if image.format in ("HEIF", "AVIF") and image.mode == "RGB":
        copies = _FEWEST_HEIF_COPIES
    elif image.mode in ("I", "F"):  # Their scale is found from all the pixels at once.
        copies += 4
    # In a very thin image, the pointers to its rows or the buffers for one outweigh the pixels.
    loaded = depth * image.width * image.height + 16 * (image.width + image.height)
    peak = copies * loaded
    if image.format in ("JPEG", "MPO") and image.info.get("progressive"):
        shares = [across * down for _, across, down, _ in image.layer]
        peak += 2 * stated_size[0] * stated_size[1] * sum(shares) / max(shares)
    return loaded, peak


def _check_heif_names(file: BinaryIO) -> None:
    """pi-heif 1.4 crashes the process on an item whose type or name is not UTF-8."""
    for kind, start, length in mp4_boxes(file):
        meta = read_at(file, start, min(length, 2**24)) if kind == b"meta" else b""
        for entry in re.finditer(rb"(?s)(?<=\0\0(..)infe)([\x02\x03])", meta):
            end = entry.start() - 8 + int.from_bytes(entry[1])
            text = meta[entry.start() + (8 if entry[2] == b"\x02" else 10) : end]
            if not text[:4].isascii() or "\ufffd" in text.decode(errors="replace"):
                raise InputError("cannot decode the image: its header is damaged")
