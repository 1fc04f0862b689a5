"""Where encoded media come from: paths, bytes, file objects, data URLs and http(s) URLs."""

import base64
import http.client
import io
import math
import os
import tempfile
import threading
import time
import urllib.parse
import urllib.request
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .settings import AudioReading, ImageReading, VideoReading, check_limit

_Settings = ImageReading | AudioReading | VideoReading

_SILENCE_TIMEOUT_S, _DOWNLOAD_TIMEOUT_S = 30, 600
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


def fetch(source: Any, settings: _Settings) -> Any:
    """The source in a form that can be opened again and again."""
    if not is_encoded(source) or isinstance(source, bytes | bytearray | _Fetched):
        return source
    if (path := local_path(source)) is not None and os.path.isfile(path):  # noqa: PTH113
        return source
    return _Fetched(_checked(source, settings))


def open_source(source: Any, settings: _Settings) -> AbstractContextManager[BinaryIO]:
    """A seekable binary file with the source's bytes, which are some and not too many."""
    return nullcontext(source.file) if isinstance(source, _Fetched) else _checked(source, settings)


def _checked(source: Any, settings: _Settings) -> BinaryIO:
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
    scheme = _scheme(source) if isinstance(source, str) else ""
    if not isinstance(source, str | os.PathLike) or scheme in ("data", "http", "https"):
        return None
    with suppress(ValueError):  # Such a name fails when it is opened.
        if isinstance(source, str) and scheme == "file":
            source = urllib.request.url2pathname(urllib.parse.urlparse(source).path)
        source = os.path.expanduser(source)  # noqa: PTH111 (Path's raises on '~name.jpg')
    return Path(source)


def _scheme(source: str) -> str:
    return source[:6].partition(":")[0].lower() if ":" in source[:6] else ""


def _open(source: Any, settings: _Settings) -> BinaryIO:
    if hasattr(source, "read"):
        return _copy_of(source, settings)
    if isinstance(source, bytes | bytearray):
        check_limit(settings, "bytes", len(source))
        return io.BytesIO(source)
    if (path := local_path(source)) is not None:
        try:
            if path.is_file():
                return path.open("rb")
            with path.open("rb") as pipe:
                return _spooled(pipe, settings)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"cannot open '{str(source)[:200]}': {cause}") from error
    if _scheme(source) != "data":
        return _download(source, settings)
    check_limit(settings, "bytes", (len(source) - source.find(",")) * 0.73)  # It may have newlines.
    return io.BytesIO(decode_data_url(source))


def _spooled(stream: Any, settings: _Settings, deadline: float = math.inf) -> BinaryIO:
    """A copy, on disk if it is large."""
    copy: Any = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (it is returned)
    read = getattr(stream, "read1", stream.read)  # Returns early, so the deadline is looked at.
    while block := read(_BLOCK_BYTES):
        if not isinstance(block, bytes):
            raise InputError("a file object must be opened in binary mode")
        check_limit(settings, "bytes", copy.tell() + len(block))
        if time.monotonic() > deadline:
            raise TimeoutError(f"it takes more than {_DOWNLOAD_TIMEOUT_S} s")
        copy.write(block)
    return copy


def _copy_of(file: Any, settings: _Settings) -> BinaryIO:
    """From its start, and left open: several prompts may hold the same file object."""
    try:
        with _FILE_OBJECT_LOCK:
            if hasattr(file, "seekable") and file.seekable():
                file.seek(0, io.SEEK_END)
                check_limit(settings, "bytes", file.tell())
                file.seek(0)
            return _spooled(file, settings)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError("a file object must be opened in binary mode") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the file object: {error}") from error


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


def _download(url: str, settings: _Settings) -> BinaryIO:
    try:
        escaped = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(escaped, headers={"User-Agent": "omni-runtime"})
        with urllib.request.urlopen(request, timeout=_SILENCE_TIMEOUT_S) as response:
            announced = getattr(response, "length", None) or 0
            check_limit(settings, "bytes", announced)
            file = _spooled(response, settings, time.monotonic() + _DOWNLOAD_TIMEOUT_S)
        if file.tell() < announced:
            raise OSError(f"it was cut off after {file.tell():,} of {announced:,} bytes")
        return file
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"cannot fetch {url}: {error}") from error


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
