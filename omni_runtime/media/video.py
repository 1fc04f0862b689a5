"""Video as a few RGB frames with their times."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .audio import Audio, decode_sound_track, load_audio
from .container import open_container, picture_track, sound_track, stated_seconds
from .frame_choice import Packets, spread_over_time
from .image import as_eight_bits, load_image
from .settings import DEFAULT_NUM_FRAMES, AudioReading, VideoReading, check_limit
from .sources import as_array, is_encoded, open_source

_USUAL_FRAME_RATE = 25
_BT709, _HDR_TRANSFERS = 1, (16, 18)  # The codes of H.273; the last two are PQ and HLG.


@dataclass(frozen=True)
class Video:
    frames: np.ndarray
    """`[frames, height, width, 3]` uint8."""
    timestamps: list[float]
    """Each frame's time, in seconds."""
    duration: float
    audio: Audio | None = None
    """The sound track, if it was asked for and there is one."""


def load_video(
    source: Any,
    num_frames: int = DEFAULT_NUM_FRAMES,
    fps: float | None = None,
    *,
    with_audio: bool = False,
) -> Video:
    """Up to `num_frames` evenly spaced frames of a path, URL or bytes, and up to `fps` a second.

    Frames that are already decoded (an array, a list of images, or either in a pair with
    metadata) are all kept, and taken as one a second unless the metadata gives `fps`.
    """
    if not num_frames >= 1 or num_frames % 1:
        raise InputError(f"num_frames must be a whole number of at least 1, not {num_frames}")
    if fps is not None and not fps > 0:
        raise InputError(f"fps must be above 0, not {fps}")
    settings = VideoReading(num_frames=num_frames, fps=fps, reduce_above_pixels=0)
    return read_video(source, settings, AudioReading() if with_audio else None)


def read_video(source: Any, settings: VideoReading, sound: AudioReading | None) -> Video:
    if is_encoded(source):
        with open_source(source, settings) as file:
            video = _decode(file, settings)
            return replace(video, audio=_sound_in_step(file, sound)) if sound else video
    metadata: Mapping[str, Any] = {}
    audio = None
    if isinstance(source, Video):
        metadata = {"frames_indices": source.timestamps, "duration": source.duration}
        source, audio = source.frames, source.audio and load_audio(source.audio)
    elif is_video_pair(source):
        source, metadata = source
    if not isinstance(source, list | tuple):
        source = as_array(source, "a path, URL, bytes, array or list of frames")
        if source.ndim != 4:
            raise InputError(f"an array of shape {source.shape} is not a stack of frames")
        source = as_eight_bits(source)  # As a whole, or a dark frame would get another scale.
    check_limit(settings, "frames", len(source))
    frames = [load_image(frame) for frame in source]
    if not frames:
        raise InputError("the video has no frames")
    if len({frame.shape for frame in frames}) > 1:
        raise InputError("the video's frames differ in size")
    return Video(np.stack(frames), *_timing(metadata, len(frames)), audio)


def _sound_in_step(file: BinaryIO, settings: AudioReading) -> Audio | None:
    """With silence in front, if it starts later than the pictures."""
    if (audio := decode_sound_track(file, settings)) is None:
        return None
    with open_container(file, "video") as container:
        tracks = (sound_track(container), picture_track(container))
        heard, seen = (float((track.start_time or 0) * track.time_base) for track in tracks)
    check_limit(settings, "seconds", heard - seen)
    silence = max(0, round((heard - seen) * audio.sample_rate))
    return replace(audio, samples=np.pad(audio.samples, (silence, 0))) if silence else audio


def is_video_pair(source: object) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping)


def _timing(metadata: Mapping[str, Any], count: int) -> tuple[list[float], float]:
    rate, indices = metadata.get("fps") or 1.0, metadata.get("frames_indices")
    try:
        times = [float(i / rate) for i in (range(count) if indices is None else indices)]
        duration = float(metadata.get("duration") or times[-1] + 1 / rate)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"cannot read the video's metadata: {error}") from error
    if len(times) != count:
        raise InputError(f"frames_indices has {len(times)} entries for {count} frames")
    if not all(0 <= time < np.inf for time in (*times, duration)):
        raise InputError("the video's metadata gives times that are negative or not finite")
    return times, duration


def _decode(file: BinaryIO, settings: VideoReading) -> Video:
    packets, times, duration = _survey(file, settings)
    count = settings.num_frames
    if settings.fps is not None:
        count = min(count, max(1, round(duration * settings.fps)))
    chosen = spread_over_time(times, count)
    check_limit(settings, "frames", len(chosen))
    pixels, kept = _read_frames(file, packets, chosen, settings)
    if len(kept) < len(chosen) and packets is not None:
        # In a stream that refreshes its picture bit by bit, a key frame is no place to start.
        everything = replace(packets, is_key=np.zeros_like(packets.is_key))
        pixels, kept = _read_frames(file, everything, chosen, settings)
    return Video(pixels, times[kept].tolist(), duration)


def _read_frames(
    file: BinaryIO, packets: Packets | None, chosen: np.ndarray, settings: VideoReading
) -> tuple[np.ndarray, list[int]]:
    """The chosen frames that can be decoded, and their indices."""
    pixels = None
    kept: list[int] = []
    with open_container(file, "video") as container:
        track = picture_track(container)
        for index, frame in _chosen_frames(container, track, packets, chosen):
            if pixels is None:  # A browser's recording may change its size later.
                size, turns = _display_size(track, frame, settings), round(frame.rotation / 90)
            upright = np.rot90(_as_rgb(frame, size), turns)
            if pixels is None:
                pixels = np.empty((len(chosen), *upright.shape), np.uint8)
            pixels[len(kept)] = upright
            kept.append(index)
    if pixels is None:
        raise InputError("cannot decode the video: it has no whole frame")
    return pixels[: len(kept)], kept


def _survey(file: BinaryIO, settings: VideoReading) -> tuple[Packets | None, np.ndarray, float]:
    """The packets if they have stamps, the frames' times, and the duration. It decodes nothing.

    Headers often lack the count of frames, and never have their times.
    """
    with open_container(file, "video") as container:
        if (track := picture_track(container)) is None:
            raise InputError("the file has no picture track")
        if track.codec_context is None:
            raise InputError("cannot decode the video: its codec is unknown")
        check_limit(settings, "pixels", track.width * track.height)
        check_limit(settings, "seconds", stated_seconds(container))
        frame_time = 1 / float(track.average_rate or _USUAL_FRAME_RATE)
        rows, length = [], 0
        for packet in (packet for packet in container.demux(track) if packet.size):
            rows.append((packet.pts, packet.is_keyframe, not packet.is_discard))
            length = packet.duration or 0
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
    check_limit(settings, "seconds", duration)
    return packets, times, duration


def _chosen_frames(
    container: Any, track: Any, packets: Packets | None, chosen: np.ndarray
) -> Iterator[tuple[int, Any]]:
    """Each with its index. Without stamps to find them by, every frame is decoded."""
    frames: Iterator[tuple[int, Any]]
    if packets is None:
        keys, frames = chosen, enumerate(container.decode(track))
    else:
        keys = np.sort(packets.stamps[packets.is_shown])[chosen]
        needed = _decode_needed(container, track, packets.needed_for(keys))
        frames = ((frame.pts, frame) for frame in needed)
    indices = dict(zip(keys.tolist(), chosen.tolist(), strict=True))
    return ((indices.pop(key), frame) for key, frame in frames if key in indices)


def _decode_needed(container: Any, track: Any, needed: np.ndarray) -> Iterator[Any]:
    codec, packets = track.codec_context, (p for p in container.demux(track) if p.size)
    run_ends = needed & ~np.append(needed[1:], False)
    for packet, is_needed, ends_run in zip(packets, needed, run_ends, strict=False):
        if is_needed:
            yield from codec.decode(packet)
        if ends_run:
            yield from codec.decode(None)
            codec.flush_buffers()


def _as_rgb(frame: Any, size: dict[str, int]) -> np.ndarray:
    if frame.color_trc in _HDR_TRANSFERS:
        frame = frame.reformat(
            format="rgb24", dst_color_trc=_BT709, dst_color_primaries=_BT709, **size
        )
    return frame.to_ndarray(format="rgb24", **size)


def _display_size(track: Any, frame: Any, settings: VideoReading) -> dict[str, int]:
    width = round(frame.width * (track.sample_aspect_ratio or 1))
    check_limit(settings, "pixels", width * frame.height)
    factor = settings.reduction(width, frame.height)
    return {"width": max(1, width // factor), "height": max(1, frame.height // factor)}
