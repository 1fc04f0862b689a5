"""Opens sound and video files with FFmpeg, by their content alone."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ...errors import InputError
from ..settings import VideoReading
from .losses import check_stated_size


class _Part:
    """With a position of its own, and no name, whose extension FFmpeg would weigh."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def read(self, count: int) -> bytes:
        if not 0 <= self._position < self._size:
            return b""
        self._file.seek(self._start + self._position)
        data = self._file.read(min(count, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_container(
    file: BinaryIO,
    kind: str,
    part: tuple[int, int] | None = None,
    max_pixels: int = VideoReading().max_pixels,
) -> Iterator[Any]:
    """To learn what a file holds, FFmpeg decodes a first frame, if it is within `max_pixels`."""
    import av

    check_stated_size(file)
    view: Any = _Part(file, *part or (0, file.seek(0, io.SEEK_END)))
    # A playlist or a script among the media must not lead FFmpeg to other files or to the network.
    options = {"protocol_whitelist": "none", "max_pixels": str(min(max_pixels, 2**31 - 1))}
    try:
        with av.open(view, "r", options=options, metadata_errors="replace") as container:
            yield container
    except (av.InvalidDataError, av.EOFError) as error:
        cause = "the file is cut off, damaged or of an unknown format"
        raise InputError(f"cannot decode the {kind}: {cause}") from error
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot decode the {kind}: {error.strerror or error}") from error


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
