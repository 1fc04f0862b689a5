"""Video as a few RGB frames with their times."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .audio import Audio, cost_of, decode_sound, load_audio
from .files.animation import read_animation
from .files.container import open_container, picture_track, sound_track
from .files.frame_choice import FrameChoice
from .files.losses import start_of
from .files.picture_track import read_picture_track
from .files.pillow_files import open_image
from .files.sound_track import find_sound
from .image import as_eight_bits, load_image
from .meter import Meter
from .settings import DEFAULT_NUM_FRAMES, AudioReading, VideoReading, check_limit
from .sources import as_array, is_encoded, open_source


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
    sound = AudioReading(reduce_above_samples=0) if with_audio else None
    return read_video(source, settings, sound)


def read_video(
    source: Any, settings: VideoReading, sound: AudioReading | None, meter: Meter | None = None
) -> Video:
    if is_encoded(source):
        with open_source(source, settings) as file:
            return _decode(file, settings, sound, meter or Meter())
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


def _decode(
    file: BinaryIO, settings: VideoReading, hearing: AudioReading | None, meter: Meter
) -> Video:
    with open_image(file, settings, meter, only_animated=True) as image:
        if image is not None:
            return Video(*read_animation(image, FrameChoice(settings, meter)))
    if hearing is None or (sound := find_sound(file, hearing)) is None:
        return Video(*read_picture_track(file, FrameChoice(settings, meter)))
    kept, working = cost_of(sound, hearing, sound.seconds)
    choice = FrameChoice(settings, meter, meter.copies * kept + working)
    frames, times, duration = read_picture_track(file, choice)
    meter.charge(frames.nbytes)
    meter.settle()
    with open_container(file, "video") as container:
        delay = max(0, start_of(sound_track(container)) - start_of(picture_track(container)))
    return Video(frames, times, duration, decode_sound(sound, hearing, meter, delay))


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
