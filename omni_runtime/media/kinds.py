"""Tells an image from a clip from a video, by content. A PDF goes with the images."""

from contextlib import suppress
from pathlib import Path

from .files.container import open_container, picture_track, sound_track
from .files.pillow_files import ANIMATED_FORMATS, open_image
from .files.sound_track import sound_beyond_ffmpeg
from .meter import Meter
from .pdf import is_pdf
from .settings import ImageReading

_ANY_SIZE = ImageReading(max_pixels=2**62)


def kind_of(path: Path) -> str | None:
    """From the header alone. None if it is none of them, or cannot be read."""
    # Whatever a damaged file makes a decoder raise, it is the same answer.
    with suppress(Exception), path.open("rb") as file:
        if is_pdf(file):
            return "image"
        with open_image(file, _ANY_SIZE, Meter()) as image:
            if image is not None:
                is_animated = image.format in ANIMATED_FORMATS and image.is_animated
                return "video" if is_animated else "image"
        if sound_beyond_ffmpeg(file) is not None:
            return "audio"
        with open_container(file, "file") as container:
            if (track := picture_track(container)) is not None and track.width:
                return "video"
            if sound_track(container).codec_context.sample_rate:
                return "audio"
    return None
