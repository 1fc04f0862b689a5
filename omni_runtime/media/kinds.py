"""Tells an image from a clip from a video, by content."""

from contextlib import suppress
from pathlib import Path

from .container import open_container, picture_track, sound_track
from .pillow_files import open_image


def kind_of(path: Path) -> str | None:
    """From the header alone. None if it is none of them, or cannot be read."""
    # Whatever a damaged file makes a decoder raise, it is the same answer.
    with suppress(Exception), path.open("rb") as file:
        if file.read(4) == b"%PDF":  # FFmpeg would find the pictures in it.
            return None
        if (image := open_image(file)) is not None:
            return "video" if image.format == "GIF" and image.is_animated else "image"
        with open_container(file, "file") as container:
            if (track := picture_track(container)) is not None and track.width:
                return "video"
            if sound_track(container).codec_context.sample_rate:
                return "audio"
    return None
