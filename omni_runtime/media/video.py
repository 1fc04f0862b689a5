"""Video as a few RGB frames with their times."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .image import load_image
from .sources import as_array, is_encoded, open_source

DEFAULT_NUM_FRAMES = 16


@dataclass(frozen=True)
class Video:
    frames: np.ndarray
    """`[frames, height, width, 3]` uint8."""
    timestamps: list[float]
    """Each frame's time, in seconds."""
    duration: float


def load_video(
    source: Any, num_frames: int = DEFAULT_NUM_FRAMES, fps: float | None = None
) -> Video:
    """Up to `num_frames` evenly spaced frames of a path, URL or bytes, and up to `fps` a second.

    Frames that are already decoded (an array, a list of images, or either in a pair with
    metadata) are all kept, and taken as one a second unless the metadata gives `fps`.
    """
    if isinstance(source, Video):
        return source
    if num_frames < 1:
        raise InputError(f"num_frames must be at least 1, not {num_frames}")
    if is_encoded(source):
        with open_source(source) as file:
            return _decode(file, num_frames, fps)
    metadata: Mapping[str, Any] = {}
    if is_video_pair(source):
        source, metadata = source
    if not isinstance(source, list | tuple):
        source = as_array(source, "a path, URL, bytes, array or list of frames")
        if source.ndim != 4:
            raise InputError(f"an array of shape {source.shape} is not a stack of frames")
    frames = _stack([load_image(frame) for frame in source])
    rate, indices = metadata.get("fps") or 1.0, metadata.get("frames_indices")
    try:
        times = [float(i / rate) for i in (range(len(frames)) if indices is None else indices)]
        duration = float(metadata.get("duration") or times[-1] + 1 / rate)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"cannot read the video's metadata: {error}") from error
    if len(times) != len(frames):
        raise InputError(f"frames_indices has {len(times)} entries for {len(frames)} frames")
    return Video(frames, times, duration)


def is_video_pair(source: object) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping)


def _stack(frames: list[np.ndarray]) -> np.ndarray:
    if not frames:
        raise InputError("the video has no frames")
    if len({frame.shape for frame in frames}) > 1:
        raise InputError("the video's frames differ in size")
    return np.stack(frames)


def _decode(file: BinaryIO, num_frames: int, fps: float | None) -> Video:
    import av

    try:
        # Headers often lack a frame count, so count the packets: it needs no decoding.
        with av.open(file, mode="r") as container:
            if not container.streams.video:
                raise InputError("the file has no picture track")
            packets = container.demux(video=0)
            total = sum(1 for packet in packets if packet.size and not packet.is_discard)
            frame_time = 1 / float(container.streams.video[0].average_rate or 24)
        if fps is not None:
            num_frames = min(num_frames, max(1, round(total * frame_time * fps)))
        wanted = set(np.linspace(0, total - 1, min(num_frames, total)).round().astype(int))
        file.seek(0)
        frames: list[np.ndarray] = []
        times: list[float] = []
        with av.open(file, mode="r") as container:
            start, time = math.inf, 0.0
            for index, frame in enumerate(container.decode(video=0)):
                time = index * frame_time if frame.time is None else frame.time
                start = min(start, time)
                if index in wanted:
                    pixels = frame.to_ndarray(format="rgb24")
                    frames.append(np.rot90(pixels, round(frame.rotation / 90)))
                    times.append(time - start)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot decode the video: {error.strerror}") from error
    return Video(_stack(frames), times, time - start + frame_time)
