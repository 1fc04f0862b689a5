"""Opens sound and video files with FFmpeg, by their content alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO

from ..errors import InputError
from .cut_off import check_not_cut_off

# A playlist or a script among the media must not lead FFmpeg to other files or to the network.
_OPTIONS = {"protocol_whitelist": "none"}


@contextmanager
def open_container(file: BinaryIO, kind: str) -> Iterator[Any]:
    import av

    check_not_cut_off(file)
    # Given a name, FFmpeg would weigh its extension.
    nameless: Any = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    try:
        with av.open(nameless, "r", options=_OPTIONS, metadata_errors="replace") as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot decode the {kind}: {error.strerror or error}") from error


def stated_seconds(container: Any) -> float:
    """The header's duration; 0 if there is none."""
    return max(container.duration or 0, 0) / 1e6


def picture_track(container: Any) -> Any:
    """The first that is not a cover image, or None."""
    import av

    cover = av.stream.Disposition.attached_pic
    return next((track for track in container.streams.video if not track.disposition & cover), None)


def sound_track(container: Any) -> Any:
    """The one that a player would choose, or None."""
    import av

    default = av.stream.Disposition.default
    return max(container.streams.audio, key=lambda t: bool(t.disposition & default), default=None)
