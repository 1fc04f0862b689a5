"""Opens image files with Pillow, by their content alone."""

import functools
import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import Image

from ..errors import InputError
from .cut_off import mp4_boxes

# Pillow would hand the first two to another program, and cannot read the pixels of the others.
_REFUSED_FORMATS = ("EPS", "WMF", "MPEG", "BUFR", "GRIB", "HDF5")


def open_image(file: BinaryIO) -> Any:
    """From the header alone; None if it is no image.

    Unlike `Image.open`, it leaves the limit on pixels to us. Pillow's is too low for some phones.
    """
    file.seek(0)
    prefix = file.read(16)
    if prefix[4:8] == b"ftyp":
        _check_heif_names(file)
    for factory, accepts in _openers():
        # With these, a format says that the file is not of its kind.
        with suppress(SyntaxError, IndexError, TypeError, struct.error):
            if accepts is None or ((fits := accepts(prefix)) and not isinstance(fits, str)):
                file.seek(0)
                return factory(file, "")
    return None


@functools.cache
def _openers() -> list[tuple[Any, Any]]:
    import pi_heif

    Image.init()
    pi_heif.register_heif_opener()
    names = sorted(set(Image.ID) - set(_REFUSED_FORMATS), key=Image.ID.index)
    # Formats without a signature are tried last.
    return sorted((Image.OPEN[name] for name in names), key=lambda opener: opener[1] is None)


def _check_heif_names(file: BinaryIO) -> None:
    """pi-heif 1.4 crashes the process on an item whose type or name is not UTF-8."""
    for kind, start, length in mp4_boxes(file):
        if kind == b"meta":
            file.seek(start)
            meta = file.read(min(length, 2**24))
            for entry in re.finditer(rb"(?s)(?<=\0\0(..)infe)([\x02\x03])", meta):
                end = entry.start() - 8 + int.from_bytes(entry[1])
                text = meta[entry.start() + (8 if entry[2] == b"\x02" else 10) : end]
                if not text[:4].isascii() or "\ufffd" in text.decode(errors="replace"):
                    raise InputError("cannot decode the image: its header is damaged")
