"""A whole reply, until it is sent. A tiny request can ask for an hour of speech."""

import io
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import WeakSet

from ..errors import ApiError
from .encoding import to_json

_IN_MEMORY_BYTES = 2**18
_PIECE_BYTES = 3 * 2**16  # Whole samples, and base64 without padding.
# A spool may always have the first. Those that have more share the second.
_OWN_BYTES, _SHARED_BYTES = 2 * 10**6, 2 * 10**9
_large = WeakSet["Spool"]()


class Spool:
    """A queue of bytes, in a temporary file once they are many."""

    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (`close` closes it)
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def append(self, data: bytes) -> None:
        if self._end + len(data) > _OWN_BYTES:
            _large.add(self)
            if sum(spool._end for spool in _large) + len(data) > _SHARED_BYTES:
                problem = f"whole replies fill the server's {_SHARED_BYTES:,} bytes for them"
                raise ApiError(f"{problem}; ask for a stream, or try again", None, 503, "no_room")
        self.file.seek(self._end)
        self._end += self.file.write(data)

    def count_written(self) -> None:
        """After writing to `file` itself."""
        self._end = self.file.seek(0, io.SEEK_END)

    def take(self) -> bytes:
        self.file.seek(self._start)
        piece = self.file.read(_PIECE_BYTES)
        self._start += len(piece)
        if not self:
            self._start = self._end = 0
            self.file.truncate(0)
        return piece

    def drain(self) -> Iterator[bytes]:
        return iter(self.take, b"")

    def close(self) -> None:
        _large.discard(self)
        self.file.close()


class SpooledList(Spool):
    """Iterating it gives the pieces of a JSON list, as often as is needed."""

    def extend(self, values: list[Any]) -> None:
        if values:
            self.append((b"," if self else b"") + to_json(values)[1:-1])

    def __iter__(self) -> Iterator[bytes]:
        yield b"["
        for start in range(self._start, self._end, _PIECE_BYTES):
            self.file.seek(start)
            yield self.file.read(_PIECE_BYTES)
        yield b"]"
