"""Tells that a file has lost its middle or its end. FFmpeg would read on, or stop, in silence."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, Literal

from ...errors import InputError

_LONGEST_DROPOUT_S = 0.3  # About one word.
_SLACK_S, _SLACK_BYTES = 0.05, 128
# A writer that cannot go back to its header leaves 0 there, or a number about this large.
_UNKNOWN_CHUNK_SIZE, _UNKNOWN_AVI_FRAMES = 0x7EF00000, 2**30
_LONGEST_OGG_PAGE, _LONGEST_ASF_PACKET = 65_307, 2**16
MP4, _MATROSKA = "mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm"
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"uuid", b"meta")
_PADDED_FORMATS = ("asf", "mpeg", "mpegts")
_MATROSKA_INDEX, _TS_PADDING = b"\x1c\x53\xbb\x6b", b"G\x1f\xff\x10"
_TIMED_OGG_PAGE = re.compile(rb"OggS\0[\0\1](?!\0{8}|\xff{8})")
_XING_HEADER = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")


class Dropouts:
    """A short one passes. Several that come close together count as one."""

    def __init__(self) -> None:
        self._lost = self._began = self._latest = 0.0

    def add(self, at: float, seconds: float) -> None:
        self._lost = max(0.0, self._lost - abs(at - self._latest) / 10)
        self._began, self._latest = self._began if self._lost else max(at, 0.0), at
        self._lost += max(seconds, 0)
        if self._lost > _LONGEST_DROPOUT_S:
            raise InputError(
                f"the file is damaged at {self._began:.1f} s: {self._lost:.1f} s or more are lost"
            )


def read_at(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(max(position, 0))
    return file.read(count + min(position, 0))


def stated_seconds(container: Any) -> float:
    """The header's duration. It is 0 if there is none, or FFmpeg may have guessed it."""
    name = container.format.name
    # In Matroska, a track has a duration of its own only where that is a guess.
    is_stated = name == _MATROSKA and any(track.duration is None for track in container.streams)
    is_stated |= name in (MP4, "flac", "ogg", "wav", "aiff")
    return max(container.duration or 0, 0) / 1e6 if is_stated else 0


def start_of(track: Any) -> float:
    return float((track.start_time or 0) * track.time_base)


def packets_of(container: Any, *tracks: Any) -> Iterator[Any]:
    with suppress(IndexError):  # PyAV raises it at the end, if a new track appeared on the way.
        yield from (packet for packet in container.demux(*tracks) if packet.size)


def whole_packets(container: Any, track: Any, file: BinaryIO) -> Iterator[Any]:
    """The track's packets. It raises on coming to a hole, or to an end that is too early.

    A gap in time is a pause, unless the bytes that would have filled it were passed over.
    """
    name, start, dropouts = container.format.name, start_of(track), Dropouts()
    ticks = {stream.index: float(stream.time_base or 0) for stream in container.streams}
    usual_skip = 2**13 if name in _PADDED_FORMATS and container.streams.video else 256
    first = last = None
    payload = overhead = largest = count = 0
    end = reached = skipped_at = start
    skipped = earliest = 0.0
    for packet in packets_of(container):
        if packet.pos is not None:
            if first is None and start > 0 and _lost_its_start(name, file, packet):
                dropouts.add(0, start)
            skip = packet.pos - payload - overhead
            is_skip = first is not None and skip > 2 * usual_skip
            if is_skip and _TS_PADDING not in read_at(file, packet.pos - skip // 2, 1024):
                skipped, skipped_at = skip, reached
            usual_skip = usual_skip if first is None else max(usual_skip, skip)
            first, last, overhead = first or packet, packet, overhead + max(skip, 0)
        if packet.is_corrupt or name == "flac":  # FLAC's packets swallow the damage.
            skipped, skipped_at = math.inf, reached
        size = packet.size + packet.get_sidedata("matroska_block_additional").data_size  # Alpha.
        payload, largest, count = payload + size, max(largest, size), count + 1
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            tick = ticks[packet.stream_index]
            time, until = stamp * tick, (stamp + (packet.duration or 0)) * tick
            if packet.stream_index == track.index:
                gap, byte_rate = time - end, payload / max(reached - start, 1)
                is_near = skipped_at > end - _LONGEST_DROPOUT_S and name not in (MP4, "avi")
                if gap > _SLACK_S and is_near and skipped > gap * byte_rate / 10:
                    dropouts.add(end - start, gap)
                    skipped = 0
                end = max(end, until)
            earliest, reached = min(earliest, time), max(reached, until)
        if packet.stream_index == track.index:
            yield packet
    if name == "avi" and len(index := track.index_entries):  # After a hole, its frames move up.
        # The index of sound at a constant rate counts bytes, so the header's count bounds it.
        lost = min(index[-1].timestamp, track.frames) * ticks[track.index] - end
        if track.frames >= _UNKNOWN_AVI_FRAMES and skipped < math.inf:
            lost = skipped * reached / payload
        dropouts.add(skipped_at - start, lost)
    if name == "ogg" and payload and not container.streams.video:
        # No later stamp shows a loss in the last pages.
        unread = skipped + container.size - payload - overhead - 1024 - 2 * largest
        dropouts.add((skipped_at if skipped else end) - start, unread * (end - start) / payload)
    # An index may follow the last packet, and an encoder's delay comes before the time 0.
    room, length = 4096 + 2 * largest + 32 * count, reached - earliest
    if first and not _is_at_end(container, track, file, (first, last), length, room):
        raise _cut_off(file, f"it stops at {reached - start:.1f} s, before its end")


def _is_at_end(
    container: Any, track: Any, file: BinaryIO, packets: tuple[Any, Any], reached: float, room: int
) -> bool:
    """Given the first and last packet, the latest time, and the bytes that may follow them."""
    name, stated, (first, last) = container.format.name, stated_seconds(container), packets
    read = last.pos + last.size
    if name == "mp3":
        header = _XING_HEADER.search(read_at(file, first.pos - 1500, 1500))
        # Some encoders count the tags, which a later program may have removed.
        stated = 0.95 * int.from_bytes(header[1]) if header else 0
        return (last.pos if _ends_in_zeros(file) else read) >= stated
    if name == _MATROSKA and _MATROSKA_INDEX in read_at(file, read, 64 + 8 * last.size):
        return True  # Up to eight packets share the position of their block.
    if name in ("flac", "ogg", _MATROSKA) and stated:
        if reached + (_SLACK_S if last.duration else 1) >= stated:
            return True
        # A FLAC that was trimmed without decoding keeps its old header, but ends on a whole frame.
        return name == "flac" and read == _size(file) and _is_one_flac_frame(last)
    if name == MP4 and _is_in_fragments(track, file, first) and len(index := track.index_entries):
        indexes = [stream.index_entries for stream in container.streams]
        read = max(own[-1].pos + own[-1].size for own in indexes if len(own))
        listed = (index[-1].timestamp - index[0].timestamp) / len(index) + index[-1].timestamp
        if read > _size(file) and ((track.duration or 0) - listed) * track.time_base > 1:
            return False
    elif name == "avi":
        is_short = reached + 1 < track.frames % _UNKNOWN_AVI_FRAMES * track.time_base
        return not (is_short and _ends_in_zeros(file))
    elif name == "asf":
        room += _LONGEST_ASF_PACKET
    elif name not in (_MATROSKA, "flv"):
        return True
    # A recorder may stop anywhere, but FFmpeg also stops at damage, with the rest unread.
    return _size(file) - read < room or _ends_in_zeros(file)


def _is_in_fragments(track: Any, file: BinaryIO, first: Any) -> bool:
    is_announced = b"mvex\0\0\0" in read_at(file, first.pos - 4096, 4096)
    return is_announced or len(track.index_entries) > track.frames


def _lost_its_start(name: str, file: BinaryIO, first: Any) -> bool:
    """Else it is an excerpt that begins at a later time."""
    if name == "ogg":
        return bool(_TIMED_OGG_PAGE.search(read_at(file, 0, min(first.pos, 2**20))))
    return name == "flac" and not _is_one_flac_frame(first)


def _is_one_flac_frame(packet: Any) -> bool:
    import av

    codec: Any = av.CodecContext.create("flac", "r")
    codec.extradata, codec.options = packet.stream.extradata, {"err_detect": "crccheck+explode"}
    with suppress(av.FFmpegError, ValueError):
        (frame,) = codec.decode(packet)
        return packet.size <= frame.to_ndarray().nbytes + 64
    return False


def check_stated_size(file: BinaryIO) -> None:
    """In these formats, FFmpeg may give a cut file the duration of what is left."""
    size, head, stated = _size(file), read_at(file, 0, 28), 0
    if head.startswith((b"RIFF", b"RIFX", b"FORM")):
        stated = (samples_end(file) or 0) - _SLACK_BYTES  # Some writers count the header too.
    elif head.startswith(b"RF64") and (length := int.from_bytes(head[20:], "little")) < 2**62:
        stated = length - _SLACK_BYTES
    elif head[4:8] in _MP4_BOXES:  # Up to its first fragment. A maker's trailer is no such box.
        boxes = itertools.takewhile(lambda box: box[0] in _MP4_BOXES, mp4_boxes(file))
        stated = max((start + length for _, start, length in boxes), default=0)
    elif head.startswith(b"OggS"):
        tail = read_at(file, size - _LONGEST_OGG_PAGE, _LONGEST_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :] if b"OggS\0" in tail else b""
        segments = sum(page[26:27])
        stated = size - len(page) + 27 + segments + sum(page[27 : 27 + segments]) if page else 0
        stated = size + 1 if _ends_in_zeros(file) else stated
    if stated > size:
        raise _cut_off(file, f"it ends after {size:,} of at least {stated:,} bytes")


def samples_end(file: BinaryIO) -> int | None:
    """Where a WAV, AIFF or AVI says that its data end. None if it does not say."""
    order: Literal["little", "big"] = "little" if read_at(file, 0, 4) == b"RIFF" else "big"
    position, size = 12, _size(file)
    for _ in range(64):
        chunk = read_at(file, position, 12)
        length = int.from_bytes(chunk[4:8], order)
        if chunk[:4] in (b"data", b"SSND") or chunk[8:] == b"movi":
            return position + length if 0 < length < _UNKNOWN_CHUNK_SIZE else None
        position = min(position + 8 + length + length % 2, size)
    return 0


def mp4_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and length of each at the top level, up to one that runs to the end."""
    position, size = 0, _size(file)
    while position + 16 <= size:
        box = read_at(file, position, 16)
        if (length := int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])) < 8:
            return
        yield box[4:8], position, length
        position += length


def _size(file: BinaryIO) -> int:
    return file.seek(0, io.SEEK_END)


def _ends_in_zeros(file: BinaryIO) -> bool:
    """As a download does that was given its room first, and then broke off."""
    length = min(_size(file) // 8, 2**16)
    return length >= 1500 and not any(read_at(file, _size(file) - length, length))


def _cut_off(file: BinaryIO, sign: str) -> InputError:
    sign = "its end is nothing but zeros" if _ends_in_zeros(file) else sign
    return InputError(f"the file is cut off or damaged: {sign}")
