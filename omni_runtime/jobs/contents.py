"""Hashes of what is in the files, and behind the URLs, that a job's requests name."""

import hashlib
import json
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from cachetools import LRUCache, cachedmethod

from omni_deploy_configs import MODEL_FILES

from ..errors import EngineDeadError, InputError, RequestTimeoutError, naming
from ..media.settings import MediaReading, VideoReading
from ..media.sources import is_url, local_path, open_source
from ..request.prompts import ParsedPrompt
from ..threads import in_background
from .folder import file_sha256

PARALLEL_READS = 8
UNREADABLE = ""

_REMEMBERED = 1024


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Contents:
    """Safe to call from any thread. A file that many rows name is read once."""

    def __init__(self) -> None:
        self._hashes, self._hashing = LRUCache[Any, str](_REMEMBERED), threading.Condition()
        self._downloads, self._closed = threading.Semaphore(PARALLEL_READS), Future[Any]()

    def close(self) -> None:
        """Start no more downloads, and wait for none."""
        if not self._closed.done():
            self._closed.set_result(None)

    def of_request(self, parsed: ParsedPrompt, limits: MediaReading | None = None) -> list[str]:
        """One for each file and URL, the voice last. A file over its limit is not read."""
        hashes = [
            self._of(source, getattr(limits, kind).max_bytes if limits else None)
            for kind, sources in parsed.prompt.media.items()
            for source in sources
            if isinstance(source, Path) or is_url(source)
        ]
        return hashes + ([voice] if (voice := self.of_voice(parsed.voice)) else [])

    def of_voice(self, voice: Any) -> str:
        """`UNREADABLE` for a name. An ONNX voice has its config beside it."""
        source = voice if is_url(voice) else local_path(voice)
        if source is None or not (own := self._of(source)):
            return UNREADABLE
        is_onnx = isinstance(source, Path) and source.suffix == ".onnx"
        return short_hash([own, self._of(Path(f"{source}.json"))]) if is_onnx else own

    def of_model(self, folder: Path) -> str:
        """Of what models load, since a training run keeps its logs and optimiser there too."""
        paths = sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern)})
        paths = [path for path in paths if path.is_file() and not path.name.startswith(".")]
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            hashes = zip(paths, pool.map(self._of, paths), strict=True)
            return short_hash({path.relative_to(folder).as_posix(): own for path, own in hashes})

    @contextmanager
    def downloaded(
        self, parsed: ParsedPrompt, limits: MediaReading, timeout: float | None
    ) -> Iterator[ParsedPrompt]:
        """With temporary files for its URLs, so that the model gets the bytes that are hashed."""

        def as_file(kind: str, index: int, url: str) -> Path:
            with naming(f"{kind} {index}"):
                download = self._download(url, getattr(limits, kind), timeout)
            folder = folders.enter_context(TemporaryDirectory(prefix="omni-runtime-"))
            with download as file, (path := Path(folder, "download")).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            return path

        with ExitStack() as folders:
            media = {
                kind: [as_file(kind, i, s) if is_url(s) else s for i, s in enumerate(sources)]
                for kind, sources in parsed.prompt.media.items()
            }
            yield replace(parsed, prompt=replace(parsed.prompt, media=media))

    def _download(
        self, url: str, limits: Any, timeout: float | None = None
    ) -> AbstractContextManager[BinaryIO]:
        """On a thread that can be left behind, so a slow host holds up no time-out or Ctrl-C."""
        with self._downloads:
            if not self._closed.done():
                opened = in_background(open_source, url, limits)
                seconds = timeout and min(timeout, threading.TIMEOUT_MAX)
                wait([opened, self._closed], seconds, FIRST_COMPLETED)
        if self._closed.done():
            raise EngineDeadError("the job has stopped")
        if not opened.done():
            raise RequestTimeoutError(f"it took more than {timeout:g} s to fetch {url}")
        return opened.result()

    @cachedmethod(lambda self: self._hashes, condition=lambda self: self._hashing)
    def _hash(self, source: Path | str, stamp: object = None) -> str:
        """A file is read again once its `stamp` has changed."""
        if isinstance(source, Path):
            return file_sha256(source)[:16]
        widest_limits = VideoReading()
        with suppress(InputError), self._download(source, widest_limits) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[call-overload]
        return UNREADABLE

    def _of(self, source: Path | str, max_bytes: int | None = None) -> str:
        with suppress(OSError, ValueError):
            if isinstance(source, str):
                return self._hash(source)
            status = source.stat()
            if source.is_file() and status.st_size <= (max_bytes or status.st_size):
                stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                return self._hash(source, stamp)
        return UNREADABLE
