"""Tells from a container's own lengths that its end is missing. FFmpeg would just stop early."""

import io
import re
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
    if head.startswith(b"RIFF"):
        stated = _riff_end(file, size)
    elif head.startswith(b"FORM"):
        stated = int.from_bytes(head[4:8]) - _SLACK_BYTES
    elif head[4:8] in _MP4_BOXES:
        stated = _mp4_end(file, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        stated = _matroska_end(file)
    elif head.startswith(b"GIF8"):
        stated = 0 if b"\0;" in _read(file, max(0, size - _SLACK_BYTES), _SLACK_BYTES) else size + 1
    elif head.startswith(b"OggS"):
        stated = _ogg_end(file, size)
    else:
        stated = _mp3_end(file)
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


def _mp4_end(file: BinaryIO, size: int) -> int:
    position = 0
    while position + 16 <= size:
        box = _read(file, position, 16)
        length = int.from_bytes(box[:4])
        length = int.from_bytes(box[8:]) if length == 1 else length
        if length < 8 or (position + length > size and box[4:8] not in _MP4_BOXES):
            return 0  # A box that runs to the end, or a maker's trailer.
        position += length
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
