"""A PDF as images of its pages. A page is drawn only when it is read."""

import hashlib
import io
import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from cachetools import LRUCache

from ..errors import InputError
from .meter import Meter
from .settings import MediaReading, check_limit
from .sources import open_source

_RENDERER = Path(__file__).with_name("files") / "pdf_renderer.py"
_BLOCK_BYTES, _TAIL_BYTES = 2**20, 2**16
_RENDERER_BYTES = 50_000_000
_BYTES_A_PIXEL = 6  # Of a picture in a page, while PDFium decodes and scales it.

_Size = tuple[int, int]
_SIZES, _SIZES_LOCK = LRUCache[Any, list[_Size]](50_000, len), threading.Lock()


def is_pdf(file: BinaryIO) -> bool:
    file.seek(0)
    start = file.read(1024)
    file.seek(0)
    # Viewers pass over what a web server has put before it.
    return any(
        line.lstrip(b"\xef\xbb\xbf \t\0").startswith(b"%PDF-") for line in start.splitlines()
    )


class Document:
    """For one thread at a time. After `close`, it can be read again."""

    def __init__(self, source: Any, settings: MediaReading) -> None:
        self.source, self._settings = source, settings
        self._renderer: subprocess.Popen[bytes] | None = None
        self._most_pages = 0
        with open_source(source, settings.image) as file:
            self.length = file.seek(0, io.SEEK_END)
            check_limit(settings.pdf, "bytes", self.length)
            file.seek(max(0, self.length - _TAIL_BYTES))
            if b"%%EOF" not in file.read():  # PDFium would make do with the pages that are left.
                raise InputError("the PDF is damaged: its end is cut off")
            self._digest = _copied(file, None)
        self.identity = (self._digest, settings.pdf.dpi)

    def pages(self, most: int, cache_salt: str) -> list["Page"]:
        """A file that was opened before needs no renderer for this."""
        key, self._most_pages = (self.identity, cache_salt), most
        with _SIZES_LOCK:
            sizes = _SIZES.get(key)
        count = len(sizes or ())
        if sizes is None:
            try:
                answer = self._open()
            finally:
                self.close()
            count, sizes = answer["num_pages"], [tuple(size) for size in answer["sizes"]]
        if count > most:
            raise InputError(
                f"the PDF has {count:,} page(s), and limit_mm_per_prompt leaves room for {most} "
                "image(s)"
            )
        with _SIZES_LOCK, suppress(ValueError):  # It is more than the cache holds.
            _SIZES[key] = sizes
        return [Page(self, index, size) for index, size in enumerate(sizes)]

    def draw(self, index: int, size: _Size) -> np.ndarray:
        if self._renderer is None:
            self._open()
        assert self._renderer and self._renderer.stdin and self._renderer.stdout
        with suppress(OSError):  # It has ended, and its answer tells why.
            self._renderer.stdin.write(b"%d\n" % index)
            self._renderer.stdin.flush()
        self._answer()
        pixels = bytearray(self._renderer.stdout.read(length := 3 * size[0] * size[1]))
        if len(pixels) < length:
            raise InputError("the PDF's renderer was ended")
        return np.frombuffer(pixels, np.uint8).reshape(size[1], size[0], 3)

    def close(self) -> None:
        renderer, self._renderer = self._renderer, None
        if renderer is not None:
            with suppress(OSError), renderer:
                renderer.kill()

    def _open(self) -> dict[str, Any]:
        settings, room = self._settings, self._settings.max_decoded_bytes
        options = {
            "length": self.length,
            "dpi": settings.pdf.dpi,
            "most_pages": self._most_pages,
            "seconds": settings.pdf.max_seconds,
            "memory": room + self.length + 2 * _RENDERER_BYTES,
            "pixels": min(settings.image.max_pixels, room // _BYTES_A_PIXEL),
        }
        command = [sys.executable, "-P", str(_RENDERER), json.dumps(options)]
        self._renderer = renderer = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        with open_source(self.source, settings.image) as file, suppress(BrokenPipeError):
            if _copied(file, renderer.stdin) != self._digest:
                raise InputError("the file changed while it was being read")
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._renderer and self._renderer.stdout
        began, seconds = time.monotonic(), self._settings.pdf.max_seconds
        if line := self._renderer.stdout.readline():
            if "error" in (answer := json.loads(line)):
                raise InputError(answer["error"])
            return answer
        if time.monotonic() - began > 0.9 * seconds:
            raise InputError(
                f"the PDF takes more than {seconds:g} s to open or to draw a page of "
                "(media_io_kwargs.pdf.max_seconds)"
            )
        raise InputError(
            "the PDF is damaged, or takes more memory to draw than a request may "
            "(media_io_kwargs.max_decoded_bytes)"
        )


@dataclass(frozen=True)
class Page:
    """It stands among a prompt's images, as a file does."""

    document: Document
    index: int
    size: _Size

    def drawn(self, meter: Meter) -> np.ndarray:
        kept = 3 * self.size[0] * self.size[1]
        meter.charge(kept, kept + _RENDERER_BYTES + self.document.length)
        return self.document.draw(self.index, self.size)


def _copied(file: BinaryIO, to: Any) -> bytes:
    """The hash of its bytes, which also go `to` a pipe, if there is one."""
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
        if to is not None:
            to.write(block)
            to.flush()
    return digest.digest()
