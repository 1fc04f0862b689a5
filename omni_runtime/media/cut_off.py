"""Tells from a container's own lengths that its end is missing. FFmpeg would just stop early."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from ..errors import InputError

# A writer that cannot go back to its header leaves 0 there, or a number about this large.
_UNKNOWN_RIFF_SIZE = 0x7FFF0000
_SLACK_BYTES = 128  # Some writers count the header, or a padding byte, in the data's length.
_LONGEST_OGG_PAGE = 65_307
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide")


def check_not_cut_off(file: BinaryIO) -> None:
    """Formats that state no length pass."""
    size, head = file.seek(0, io.SEEK_END), _read(file, 0, 12)
    may_end_in_zeros = True
    if head.startswith(b"RIFF"):
        stated = _riff_end(file, size)
    elif head.startswith(b"RF64"):
        length = int.from_bytes(_read(file, 20, 8), "little")
        stated = length - _SLACK_BYTES if length < 2**62 else 0
    elif head.startswith(b"FORM"):
        stated = int.from_bytes(head[4:8]) - _SLACK_BYTES
    elif head[4:8] in _MP4_BOXES:
        stated = _mp4_end(file)
    elif head.startswith(b"GIF8"):
        stated = _gif_end(file)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        stated, may_end_in_zeros = _matroska_end(file), False
    elif head.startswith(b"OggS"):
        stated, may_end_in_zeros = max(_ogg_end(file, size), size), False
    else:
        stated, may_end_in_zeros = _mp3_end(file), False
    if stated <= size and not may_end_in_zeros:
        _check_not_zero_filled(file, stated)
    file.seek(0)
    if stated > size:
        raise InputError(
            f"the file is cut off: it ends after {size:,} of at least {stated:,} bytes"
        )


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _riff_end(file: BinaryIO, size: int) -> int:
    position = 12
    for _ in range(64):
        chunk = _read(file, position, 12)
        length = int.from_bytes(chunk[4:8], "little")
        if chunk[:4] == b"data" or chunk[8:] == b"movi":
            return position + length - _SLACK_BYTES if length < _UNKNOWN_RIFF_SIZE else 0
        position = min(position + 8 + length + length % 2, size)
    return 0


def _check_not_zero_filled(file: BinaryIO, end: int) -> None:
    """A download that was given its room first, and then broke off."""
    length = min(end // 8, 2**16)
    if length >= 1500 and not any(_read(file, end - length, length)):
        raise InputError("the file is cut off: its end is nothing but zeros")


def mp4_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and length of each at the top level, up to one that runs to the end."""
    size, position = file.seek(0, io.SEEK_END), 0
    while position + 16 <= size:
        box = _read(file, position, 16)
        length = int.from_bytes(box[:4])
        length = int.from_bytes(box[8:]) if length == 1 else length
        if length < 8:
            return
        yield box[4:8], position, length
        position += length


def _mp4_end(file: BinaryIO) -> int:
    """A maker's trailer is no box of these kinds."""
    return max(
        (at + length for kind, at, length in mp4_boxes(file) if kind in _MP4_BOXES), default=0
    )


def _gif_end(file: BinaryIO) -> int:
    def palette_bytes(position: int) -> int:
        flags = sum(_read(file, position, 1))
        return (flags >> 7) * 6 << (flags & 7)

    position = 13 + palette_bytes(10)
    while (kind := _read(file, position, 1)) in (b"!", b","):  # An extension, or a frame.
        position += 2 if kind == b"!" else 11 + palette_bytes(position + 9)
        while length := sum(_read(file, position, 1)):
            position += length + 1
        position += 1
    return position


def _matroska_end(file: BinaryIO) -> int:
    position = 0
    for _element in ("header", "segment"):
        field = _read(file, position + 4, 8).ljust(8, b"\0")
        width = min(9 - field[0].bit_length(), 8)
        all_ones = (1 << 7 * width) - 1
        length = int.from_bytes(field[:width]) & all_ones
        if length == all_ones:  # Unknown, as a browser records it.
            return 0
        position += 4 + width + length
    return position


def _ogg_end(file: BinaryIO, size: int) -> int:
    start = max(0, size - _LONGEST_OGG_PAGE)
    tail = _read(file, start, _LONGEST_OGG_PAGE)
    if (page := tail.rfind(b"OggS\0")) < 0:
        return 0
    segments = sum(tail[page + 26 : page + 27])
    return start + page + 27 + segments + sum(tail[page + 27 : page + 27 + segments])


def _mp3_end(file: BinaryIO) -> int:
    tag, start = _read(file, 0, 10), 0
    if tag.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    # The first frame of most files holds flags, then the counts of frames and of bytes.
    summary = rb"\xff[\xe0-\xff].{11,36}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})"
    found = re.match(summary, _read(file, start, 64), re.DOTALL)
    # Some encoders count the tags, which a later program may have removed.
    return int(0.95 * int.from_bytes(found[1])) if found else 0
