"""Where encoded media come from: paths, bytes, file objects, data URLs and http(s) URLs."""

import base64
import http.client
import io
import os
import threading
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError

_DOWNLOAD_TIMEOUT_S = 30
_FILE_OBJECT_LOCK = threading.Lock()


def is_encoded(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")


def open_source(source: Any) -> BinaryIO:
    """A seekable binary file with the source's bytes."""
    if hasattr(source, "read"):
        return io.BytesIO(_read_whole(source))
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    if isinstance(source, str):
        scheme = source.partition(":")[0].lower()
        if scheme == "data":
            header, _, data = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise InputError("a data URL must be base64: 'data:<type>;base64,<data>'")
            return io.BytesIO(decode_base64(data))
        if scheme in ("http", "https"):
            return io.BytesIO(_download(source))
        if scheme == "file":
            source = urllib.request.url2pathname(urllib.parse.urlparse(source).path)
    try:
        return Path(source).expanduser().open("rb")
    except (OSError, ValueError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot open '{str(source)[:200]}': {cause}") from error


def _read_whole(file: Any) -> bytes:
    """From its start, and left open: several prompts may hold the same file object."""
    try:
        with _FILE_OBJECT_LOCK:
            if file.seekable():
                file.seek(0)
            data = file.read()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the file object: {error}") from error
    if not isinstance(data, bytes):
        raise InputError("a file object must be opened in binary mode")
    return data


def decode_base64(data: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise InputError(f"the data is not valid base64: {error}") from error


def _download(url: str) -> bytes:
    try:
        escaped = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(escaped, headers={"User-Agent": "omni-runtime"})
        with urllib.request.urlopen(request, timeout=_DOWNLOAD_TIMEOUT_S) as response:
            return response.read()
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
    if array.dtype.kind not in "uif" or array.ndim == 0:
        raise InputError(f"expected {accepted}, not {type(source).__name__}")
    if array.size == 0:
        raise InputError("it is empty")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError("it holds NaN or infinite values")
    return array
