"""Output that waits to be sent. A tiny request can ask for an hour of speech."""

import io
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

_IN_MEMORY_BYTES = 2**18
_PIECE_BYTES = 3 * 2**16  # Whole samples, and base64 without padding.


class Spool:
    """A queue of bytes, in a temporary file once they are many."""

    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (`close` closes it)
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def append(self, data: bytes) -> None:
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
        self.file.close()
