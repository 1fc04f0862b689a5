"""The chosen frames of a file that FFmpeg reads, as a player shows them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from ...errors import InputError
from ..settings import VideoReading, check_limit
from .container import open_container, picture_track
from .frame_choice import FrameChoice, Packets
from .losses import Dropouts, packets_of, start_of, stated_seconds, whole_packets

_USUAL_FRAME_RATE = 25
_BT709, _HDR_TRANSFERS = 1, (16, 18)  # The codes of H.273; the last two are PQ and HLG.
_USUAL_FRAMES_HELD, _MOST_FRAMES_HELD, _BYTES_PER_PACKET = 5, 18, 250


def read_picture_track(
    file: BinaryIO, choice: FrameChoice
) -> tuple[np.ndarray, list[float], float]:
    """The frames, their times and the duration."""
    packets, times, duration = _survey(file, choice)
    chosen = choice.among(times, duration)
    pixels, kept = _read_frames(file, packets, chosen, choice)
    if len(kept) < len(chosen) and packets is not None:
        # In a stream that refreshes its picture bit by bit, a key frame is no place to start.
        # And where there is damage, this finds how far it goes.
        del pixels
        everything = replace(packets, is_key=np.zeros_like(packets.is_key))
        pixels, kept = _read_frames(file, everything, chosen, choice)
    if pixels is None:
        raise InputError("cannot decode the video: it has no whole frame")
    return pixels[: len(kept)], times[kept].tolist(), duration


def _open(file: BinaryIO, settings: VideoReading) -> Any:
    """It lets a frame pass that is over a lowered limit, so that the error can give its size."""
    most = max(settings.max_pixels, VideoReading().max_pixels)
    return open_container(file, "video", max_pixels=most)


def _survey(file: BinaryIO, choice: FrameChoice) -> tuple[Packets | None, np.ndarray, float]:
    """The packets if they have stamps, the frames' times, and the duration. It decodes nothing.

    Headers often lack the count of frames, and never have their times.
    """
    settings = choice.settings
    with _open(file, settings) as container:
        if (track := picture_track(container)) is None:
            raise InputError("the file has no picture track")
        if track.codec_context is None:
            raise InputError("cannot decode the video: its codec is unknown")
        if not track.width:
            raise InputError(
                f"cannot decode the video: it is damaged, or a frame is over the limit of "
                f"{settings.max_pixels:,} pixels (media_io_kwargs.video.max_pixels)"
            )
        check_limit(settings, "pixels", track.width * track.height)
        check_limit(settings, "seconds", stated := stated_seconds(container))
        frame_time = 1 / float(track.average_rate or _USUAL_FRAME_RATE)
        count = choice.count(track.frames or round(stated / frame_time), stated)
        size, working = _display_size(track, track), _decoder_bytes(track, track.frames)
        choice.charge(count, choice.fit(count, size, working), working)
        rows, length, is_last_cut = [], 0, False
        for packet in whole_packets(container, track, file):
            rows.append((packet.pts, packet.is_keyframe, not packet.is_discard))
            length, is_last_cut = packet.duration or 0, packet.is_corrupt
            if len(rows) % 4096 == 0:
                choice.meter.charge(0, _BYTES_PER_PACKET * len(rows))
        del rows[len(rows) - is_last_cut :]  # The recorder was stopped in the middle of it.
        tick = float(track.time_base)
        # AVI has no stamps. FFmpeg's guesses are wrong where frames are stored out of order.
        guessed = container.format.name == "avi" and track.codec_context.has_b_frames
    stamps = [stamp for stamp, _, is_shown in rows if is_shown]
    if not stamps:
        raise InputError("the video has no frames")
    packets, times = None, np.arange(len(stamps)) * frame_time
    if not guessed and all(row[0] is not None for row in rows) and len(set(stamps)) == len(stamps):
        packets, times = Packets(*map(np.array, zip(*rows, strict=True))), np.sort(stamps)
        times = (times - times[0]) * tick
    duration = float(times[-1] + (length * tick or frame_time))
    return packets, times, duration


def _read_frames(
    file: BinaryIO, packets: Packets | None, chosen: np.ndarray, choice: FrameChoice
) -> tuple[np.ndarray | None, list[int]]:
    """The chosen frames that can be decoded, and their indices."""
    pixels = size = None
    kept: list[int] = []
    buffers: set[int] = set()
    with _open(file, choice.settings) as container:
        track = picture_track(container)
        track.codec_context.options = {"max_pixels": container.options["max_pixels"]}
        if packets is None:  # Without stamps to find them by, every frame is decoded.
            keys, needed = chosen, np.ones(0, bool)
        else:
            keys = np.sort(packets.stamps[packets.is_shown])[chosen]
            needed = packets.needed_for(keys)
        indices = dict(zip(keys.tolist(), chosen.tolist(), strict=True))
        for number, frame in enumerate(_decode_needed(container, track, needed)):
            # A browser's recording may change its size at any frame.
            check_limit(choice.settings, "pixels", frame.width * frame.height)
            # No header says how many frames a decoder keeps, but it uses its buffers again.
            if len(buffers) < _MOST_FRAMES_HELD:
                buffers.add(frame.planes[0].buffer_ptr)
            working = _decoder_bytes(frame, len(needed), len(buffers))
            if size is None:
                size = choice.fit(len(chosen), _display_size(track, frame), working)
                matrix = _display_matrix(frame)
            choice.charge(len(chosen), size, working)
            if (index := indices.pop(number if packets is None else frame.pts, None)) is not None:
                upright = _as_shown(_as_rgb(frame, *size), matrix)
                if pixels is None:
                    pixels = np.empty((len(chosen), *upright.shape), np.uint8)
                pixels[len(kept)] = upright
                kept.append(index)
    return pixels, kept


def _decode_needed(container: Any, track: Any, needed: np.ndarray) -> Iterator[Any]:
    """An empty mask stands for every packet."""
    import av

    codec, dropouts, tick = track.codec_context, Dropouts(), float(track.time_base)
    frame_time, last = 1 / float(track.average_rate or _USUAL_FRAME_RATE), len(needed) - 1
    end = np.flatnonzero(needed)[-1] if len(needed) else math.inf
    for number, packet in enumerate(packets_of(container, track)):
        if number > end:
            break
        if last < 0 or needed[number]:
            try:
                yield from codec.decode(packet)
            except av.FFmpegError:
                time = number * frame_time if packet.pts is None else packet.pts * tick
                dropouts.add(time - start_of(track), frame_time)
            if number < last and not needed[number + 1]:
                yield from codec.decode(None)
                codec.flush_buffers()
    yield from codec.decode(None)


def _decoder_bytes(picture: Any, num_frames: int, num_buffers: int = 0) -> float:
    """For a track or a frame. The count of frames is 0 if it is not known."""
    held = min(max(num_buffers + 1, _USUAL_FRAMES_HELD), _MOST_FRAMES_HELD, num_frames or math.inf)
    bits = picture.format.padded_bits_per_pixel if picture.format else 12
    # Each frame has its motion vectors, and the decoder its tables.
    return picture.width * picture.height * ((bits / 8 + 0.75) * held + 2)


def _as_rgb(frame: Any, width: int, height: int) -> np.ndarray:
    form = {"format": "rgb24", "width": width, "height": height}
    if frame.color_trc in _HDR_TRANSFERS:
        frame = frame.reformat(dst_color_trc=_BT709, dst_color_primaries=_BT709, **form)
    return frame.to_ndarray(**form)


def _display_size(track: Any, picture: Any) -> tuple[int, int]:
    return round(picture.width * (track.sample_aspect_ratio or 1)), picture.height


def _display_matrix(frame: Any) -> list[int]:
    """A stored pixel (x, y) is shown at (a x + c y, b x + d y)."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return [1, 0, 0, 1]
    return np.frombuffer(data, np.int32)[[0, 1, 3, 4]].tolist()


def _as_shown(pixels: np.ndarray, matrix: list[int]) -> np.ndarray:
    across, b, c, down = matrix
    if abs(b) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
