"""Tells an image from a clip from a video, by content."""

from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from .container import open_container, picture_track
from .image import is_animated


def kind_of(path: Path) -> str | None:
    """From the header alone. None if it is none of them, or cannot be read."""
    with suppress(OSError, InputError), path.open("rb") as file:
        if (animated := is_animated(file)) is not None:
            return "video" if animated else "image"
        with open_container(file, "file") as container:
            if (track := picture_track(container)) is not None and track.width:
                return "video"
            if container.streams.audio and container.streams.audio[0].codec_context.sample_rate:
                return "audio"
    return None
