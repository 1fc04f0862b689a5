"""Tells which key a file's content has without decoding it, if it was decoded before."""

import hashlib
import io
import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from ..media.meter import Meter
from ..media.pdf import Page
from ..media.sources import local_path, open_source
from ..request.media_keys import Keyed

_MOST_FILES = 16_384
_READ_WHOLE_BYTES = 16_000_000
_COARSEST_FILE_TIME_S = 2  # FAT's. Within it, a second write may leave a file's times as they are.


class _Decoded(NamedTuple):
    item: Keyed
    """Without its content."""
    cost: int
    """What it added to its request's meter."""
    room: float
    room_wanted: float
    """A video is reduced to fit, so it is the same only in the same room, or in enough."""


class KnownFiles:
    """Safe to call from several threads."""

    def __init__(self) -> None:
        self._decoded = LRUCache[Hashable, _Decoded](_MOST_FILES)
        self._lock = threading.Lock()

    def read(
        self,
        source: Any,
        reading: tuple[Any, ...],
        meter: Meter,
        decode: Callable[[Any], Keyed],
        is_held: Callable[[str], bool],
    ) -> tuple[Any, Keyed]:
        """The source in a form to decode later, and its item, with no content if that is held.

        `reading` is the settings of its kind, and then all else that `decode` depends on.
        """
        source, identity = _identified(source, reading[0])
        with self._lock:
            known = self._decoded.get((identity, reading))
        kept, room = meter.kept, meter.limit - meter.kept
        is_same = known and (room == known.room or min(room, known.room) >= known.room_wanted)
        if known and is_same and is_held(known.item.key):
            meter.charge(known.cost / meter.copies)  # So the next items get the room that they had.
            return source, known.item
        item = decode(source)
        meter.settle()
        if identity and (not local_path(source) or _identified(source, reading[0])[1] == identity):
            known = _Decoded(replace(item, content=None), meter.kept - kept, room, meter.wanted)
            with self._lock:
                self._decoded[identity, reading] = known
        return source, item


def _identified(source: Any, settings: Any) -> tuple[Any, Hashable]:
    """A small file becomes its bytes, so that what is decoded is what was hashed.

    A large one on disk takes longer to hash than to decode a few frames of. It is told by its
    place and times, once they have settled, and until then by nothing.
    """
    if isinstance(source, Page):
        return source, (source.document.identity, source.index)
    with open_source(source, settings) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if size <= _READ_WHOLE_BYTES or isinstance(file, io.BytesIO):
            return (data := file.read()), hashlib.sha256(data).digest()
        if (path := local_path(source)) is None:
            return source, hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        path, stat = path.absolute(), os.fstat(file.fileno())
    if time.time() - max(stat.st_mtime, stat.st_ctime) <= _COARSEST_FILE_TIME_S:
        return path, None
    return path, (path, stat.st_dev, stat.st_ino, size, stat.st_mtime_ns, stat.st_ctime_ns)
