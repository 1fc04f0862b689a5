"""A file's sound as blocks of float samples, with silence in its pauses and short dropouts."""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from ...errors import InputError
from ..settings import AudioReading, check_limit
from . import losses
from .container import open_container, sound_track

BLOCK_SAMPLES = 2**16
_JITTER_S, _LONGEST_BROADCAST_GAP_S, _AMR_FRAME_S = 0.1, 10, 0.02
_SCAN_BYTES = 2**18
# They have no time stamps. Their frames stand alone, and tags may lie between them.
_BARE_FORMATS = ("mp3", "aac", "ac3", "eac3", "dts", "loas")
_ID3_TAG = re.compile(rb"ID3[\2-\4]\0[\0-\xff]([\0-\x7f]{4})")
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}")


@dataclass(frozen=True)
class Sound:
    rate: int
    channels: int
    seconds: float
    """As far as it is known without decoding."""
    read_blocks: Callable[[], Iterator[np.ndarray]]
    """Each is `[channels, samples]`."""
    is_padded: bool = False
    """Its last frame may run past `seconds`, with what the encoder filled it up with."""


def find_sound(file: BinaryIO, settings: AudioReading) -> Sound | None:
    """None if the file has none."""
    if (sound := sound_beyond_ffmpeg(file)) is not None:
        return sound
    parts, seconds, form = _chained_parts(file), 0.0, None
    for part in parts:
        with open_container(file, "audio", part, max_pixels=1) as container:
            if (track := sound_track(container)) is None:
                return None
            if track.codec_context is None or not track.codec_context.sample_rate:
                raise InputError("cannot decode the audio: it is empty, or its codec is unknown")
            form = form or (track.codec_context.sample_rate, track.layout)
            seconds += _seconds(container, track, settings)
            is_padded = container.format.name == losses.MP4 and track.frames >= len(
                track.index_entries
            )
    assert form is not None
    read_blocks = partial(_blocks, file, parts, *form)
    return Sound(form[0], form[1].nb_channels, seconds, read_blocks, is_padded)


def _seconds(container: Any, track: Any, settings: AudioReading) -> float:
    stated, tick = losses.stated_seconds(container), float(track.time_base)
    check_limit(settings, "seconds", stated)
    if stated and track.duration:
        return min(stated, track.duration * tick)
    # A live recording states no length, or that of its first part. Its packets tell.
    seconds, previous = 0.0, track.start_time
    for packet in losses.packets_of(container, track):
        if packet.pts is not None:
            step = 0 if previous is None else (packet.pts - previous) * tick
            seconds, previous = seconds + (0 if _is_splice(container, step) else step), packet.pts
            check_limit(settings, "seconds", seconds)
    return max(seconds, 0)


def _is_splice(container: Any, gap: float) -> bool:
    """In a broadcast's format, the clock may jump."""
    return abs(gap) > _LONGEST_BROADCAST_GAP_S and container.format.name.startswith("mpeg")


def sound_beyond_ffmpeg(file: BinaryIO) -> Sound | None:
    """It takes a big-endian WAV's samples as little-endian, and refuses an AIFF with no length."""
    head = losses.read_at(file, 0, 4)
    if head != b"RIFX" and (head != b"FORM" or losses.samples_end(file) is not None):
        return None
    import soundfile

    def opened() -> Any:
        file.seek(0)
        try:
            return soundfile.SoundFile(file)
        except soundfile.LibsndfileError as error:
            raise InputError(f"cannot decode the audio: {error.error_string}") from error

    def read_blocks() -> Iterator[np.ndarray]:
        with opened() as sound:
            while len(block := sound.read(BLOCK_SAMPLES, "float32", always_2d=True)):
                yield block.T

    losses.check_stated_size(file)
    with opened() as sound:
        return Sound(sound.samplerate, sound.channels, sound.frames / sound.samplerate, read_blocks)


def _chained_parts(file: BinaryIO) -> list[tuple[int, int]]:
    """An Ogg may be several files in a row. FFmpeg stops where their rate or channels change."""
    starts, size, previous = [0], file.seek(0, io.SEEK_END), 0
    for at in range(0, size, _SCAN_BYTES) if losses.read_at(file, 0, 4) == b"OggS" else ():
        for page in _FIRST_OGG_PAGE.finditer(losses.read_at(file, at, _SCAN_BYTES + 13)):
            if at + page.start() - previous > 256:  # Else it opens another track of the same part.
                starts.append(at + page.start())
            previous = at + page.start()
    return list(itertools.pairwise([*starts, size]))


def _blocks(
    file: BinaryIO, parts: list[tuple[int, int]], rate: int, layout: Any
) -> Iterator[np.ndarray]:
    """Files that were joined may change their rate or channels."""
    import av

    def form(frame: Any) -> tuple[Any, ...] | None:
        if isinstance(frame, float):
            return None
        return frame.format.name, frame.layout.name, frame.sample_rate

    for part in parts:
        with open_container(file, "audio", part, max_pixels=1) as container:
            read = _bare_frames if container.format.name in _BARE_FORMATS else _timed_frames
            frames = read(container, sound_track(container), file)
            for is_sound, run in itertools.groupby(frames, form):
                if not is_sound:
                    yield from silence(round(sum(run) * rate), layout.nb_channels)
                    continue
                resampler = av.AudioResampler("flt", layout, rate, frame_size=BLOCK_SAMPLES)
                for frame in itertools.chain(run, [None]):
                    if frame is not None:
                        frame.pts = None
                    for block in resampler.resample(frame):
                        yield block.to_ndarray().reshape(block.samples, -1).T


def silence(count: int, channels: int) -> Iterator[np.ndarray]:
    for done in range(0, count, BLOCK_SAMPLES):
        yield np.zeros((channels, min(count - done, BLOCK_SAMPLES)), np.float32)


def _decoded(track: Any, packet: Any) -> list[Any] | None:
    """None if the packet is damaged."""
    import av

    try:
        return track.codec_context.decode(packet)
    except av.FFmpegError:
        return None


def _timed_frames(container: Any, track: Any, file: BinaryIO) -> Iterator[Any]:
    """Frames, and a number of seconds for each silence between them."""
    codec, tick, start = track.codec_context, float(track.time_base), losses.start_of(track)
    dropouts, clock, is_after_loss = losses.Dropouts(), None, False
    for packet in itertools.chain(losses.whole_packets(container, track, file), [None]):
        if codec.name.startswith("amr"):
            # FFmpeg has no decoder for the frames that stand for silence.
            for piece in codec.parse(None if packet is None else bytes(packet)):
                yield from _decoded(track, piece) or [_AMR_FRAME_S]
            continue
        if (frames := _decoded(track, packet)) is None and packet is not None:
            time = (packet.pts or 0) * tick
            dropouts.add(time - start, (packet.duration or 0) * tick or _JITTER_S)
            clock, is_after_loss = max(time, start) if clock is None else clock, True
        if frames and frames[0].pts is not None:
            time = frames[0].pts * tick
            gap = 0.0 if clock is None else time - clock
            is_gap = gap > (0 if is_after_loss else _JITTER_S) and not _is_splice(container, gap)
            if is_gap:
                yield gap
            if clock is None or is_gap or abs(gap) > _LONGEST_BROADCAST_GAP_S:
                clock = time
            is_after_loss = False
        for frame in frames or ():
            clock = None if clock is None else clock + frame.samples / frame.sample_rate
            yield frame


def _bare_frames(container: Any, track: Any, file: BinaryIO) -> Iterator[Any]:
    """As `_timed_frames`. A dropout lasts as long as the bytes that it spoilt would have."""
    dropouts, is_after_loss = losses.Dropouts(), False
    clock = heard_seconds = 0.0
    heard_bytes = good_end = tag_end = unseen = 0
    for packet in itertools.chain(losses.whole_packets(container, track, file), [None]):
        if not (frames := _decoded(track, packet)):
            is_after_loss |= frames is None
            continue
        seconds = sum(frame.samples / frame.sample_rate for frame in frames)
        if packet is not None and packet.pos is not None:
            if is_after_loss and heard_bytes:
                # A packet's position leaves out what FFmpeg passed over in raw AAC.
                ahead = losses.read_at(file, good_end, _SCAN_BYTES)
                if (found := ahead.find(bytes(packet))) >= 0:
                    unseen, ahead = good_end + found - packet.pos, ahead[:found]
                if tag := _ID3_TAG.search(ahead):
                    length = sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
                    tag_end = good_end + tag.end() + length
                if good_end >= tag_end and b"APETAGEX" not in ahead:
                    lost = round(len(ahead) * heard_seconds / heard_bytes / seconds) * seconds
                    dropouts.add(clock, lost)
                    clock += lost
                    yield lost
            heard_bytes, good_end = heard_bytes + packet.size, packet.pos + unseen + packet.size
        clock, heard_seconds, is_after_loss = clock + seconds, heard_seconds + seconds, False
        yield from frames
