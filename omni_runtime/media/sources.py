"""Where encoded media come from: paths, bytes, file objects, data URLs and http(s) URLs."""

import base64
import io
import os
import tempfile
import threading
import urllib.parse
import urllib.request
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .settings import KindReading, check_limit

_BLOCK_BYTES, _IN_MEMORY_BYTES = 2**20, 2**25
_BASE64_SLICE, _URL_SAFE = 2**17, str.maketrans("-_", "+/")
_FILE_OBJECT_LOCK = threading.Lock()


class _Fetched:
    """A copy of what cannot be read twice, or not cheaply."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        weakref.finalize(self, file.close)


def is_encoded(source: object) -> bool:
    kinds = str | os.PathLike | bytes | bytearray | _Fetched
    return isinstance(source, kinds) or hasattr(source, "read")


def fetch(source: Any, settings: KindReading) -> Any:
    """The source in a form that can be opened again and again."""
    if not is_encoded(source) or isinstance(source, bytes | bytearray | _Fetched):
        return source
    if (path := local_path(source)) is not None and os.path.isfile(path):  # noqa: PTH113
        return source
    return _Fetched(_checked(source, settings))


def open_source(source: Any, settings: KindReading) -> AbstractContextManager[BinaryIO]:
    """A seekable binary file with the source's bytes, which are some and not too many."""
    return nullcontext(source.file) if isinstance(source, _Fetched) else _checked(source, settings)


def _checked(source: Any, settings: KindReading) -> BinaryIO:
    file = _open(source, settings)
    try:
        if not (size := file.seek(0, io.SEEK_END)):
            raise InputError("the file is empty")
        check_limit(settings, "bytes", size)
    except InputError:
        file.close()
        raise
    file.seek(0)
    return file


def local_path(source: Any) -> Path | None:
    """The file that a source names, if it names one."""
    if not isinstance(source, str | os.PathLike) or is_url(source) or is_data_url(source):
        return None
    with suppress(ValueError):  # Such a name fails when it is opened.
        if isinstance(source, str) and source[:5].lower() == "file:":
            source = urllib.request.url2pathname(urllib.parse.urlparse(source).path)
        source = os.path.expanduser(source)  # noqa: PTH111 (Path's raises on '~name.jpg')
    return Path(source)


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:6].lower().startswith(("http:", "https:"))


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    """A file that cannot be opened or read is bad input."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot {action}: {getattr(error, 'strerror', None) or error}") from error


def _open(source: Any, settings: KindReading) -> BinaryIO:
    check_size = partial(check_limit, settings, "bytes")
    if hasattr(source, "read"):  # From its start, and left open: several prompts may hold it.
        with failing_to("read the file object"), _FILE_OBJECT_LOCK:
            if hasattr(source, "seekable") and source.seekable():
                source.seek(0, io.SEEK_END)
                check_size(source.tell())
                source.seek(0)
            return _spooled(_blocks_of(source), settings)
    if isinstance(source, bytes | bytearray):
        check_size(len(source))
        return io.BytesIO(source)
    if (path := local_path(source)) is not None:
        with failing_to(f"open '{str(source)[:200]}'"):
            if path.is_file():
                return path.open("rb")
            with path.open("rb") as pipe:
                return _spooled(_blocks_of(pipe), settings)
    if is_url(source):
        from .download import download  # A stage's process has no use for an HTTP library.

        with failing_to(f"fetch {source}"), closing(download(source, check_size)) as blocks:
            return _spooled(blocks, settings)
    check_size((len(source) - source.find(",")) * 0.73)  # It may have newlines.
    return io.BytesIO(decode_data_url(source))


def _blocks_of(stream: Any) -> Iterator[bytes]:
    if not isinstance(stream.read(0), bytes):
        raise InputError("a file object must be opened in binary mode")
    while block := stream.read(_BLOCK_BYTES):
        yield block


def _spooled(blocks: Iterable[bytes], settings: KindReading) -> BinaryIO:
    """A copy, on disk if it is large."""
    copy: Any = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (it is returned)
    for block in blocks:
        check_limit(settings, "bytes", copy.tell() + len(block))
        copy.write(block)
    return copy


def decode_data_url(url: str) -> bytes:
    start = url.find(",") + 1
    if not url[:start].lower().endswith(";base64,"):
        raise InputError("a data URL must be base64: 'data:<type>;base64,<data>'")
    return decode_base64(url, start)


def decode_base64(data: str, start: int = 0) -> bytes:
    """Standard or URL-safe, padded or not.

    In slices, as each holds the interpreter's lock, and live streams share the process.
    """
    pieces, rest = [], ""
    try:
        for at in range(start, len(data), _BASE64_SLICE):
            text = rest + "".join(data[at : at + _BASE64_SLICE].split())
            cut = max(0, len(text) - len(text) % 4 - 4)  # Only the very end may have padding.
            if "=" in text[:cut]:
                raise ValueError("it goes on after its padding")
            pieces.append(base64.b64decode(text[:cut].translate(_URL_SAFE), validate=True))
            rest = text[cut:]
        rest += "=" * (-len(rest) % 4)
        return b"".join([*pieces, base64.b64decode(rest.translate(_URL_SAFE), validate=True)])
    except ValueError as error:
        raise InputError(f"the data is not valid base64: {error}") from error


def as_array(source: Any, accepted: str) -> np.ndarray:
    """A numeric, finite, non-empty array from an array, a tensor or nested lists."""
    if hasattr(source, "cpu"):  # A torch tensor, told without importing torch.
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise InputError(f"expected {accepted}, not rows of different lengths") from error
    if array.dtype.kind not in "uifb" or array.ndim == 0:
        raise InputError(f"expected {accepted}, not {type(source).__name__}")
    if array.size == 0:
        raise InputError("it is empty")
    check_finite(array)
    return array.astype(np.float32) if array.dtype.kind == "b" else array


def check_finite(array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError("it holds NaN or infinite values")
