"""Model files, from a folder or from the Hugging Face hub."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import ConfigError


class _Stopwatch:
    """Runs while any thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside, self._total, self._last_read = 0, 0.0, 0.0

    def seconds(self, entering: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            self._total += now - self._last_read if self._inside else 0
            self._inside, self._last_read = self._inside + entering, now
            return self._total


_downloading = _Stopwatch()


def download_seconds() -> float:
    """How long this process has waited for the hub so far."""
    return _downloading.seconds()


def model_folder(model: str, patterns: list[str]) -> Path:
    """The folder of `model`, after downloading those of its files that match `patterns`."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class SlowOnlyBar(tqdm):
        """Shows a real download, and stays silent when the files are already here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 3, "mininterval": 3})

    with _hub_call(model):
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=SlowOnlyBar))


def model_file(model: str, name: str) -> Path:
    """One file of `model`."""
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise ConfigError(f"the folder '{model}' has no {name}")
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    with _hub_call(model):
        return Path(hf_hub_download(model, name))


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file; empty if there is none."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


@contextmanager
def _hub_call(model: str) -> Iterator[None]:
    from huggingface_hub.errors import EntryNotFoundError

    _downloading.seconds(entering=1)
    try:
        yield
    except (OSError, ValueError, EntryNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"'{model}' is not a folder, and could not be fetched from the hub: {cause}"
        ) from error
    finally:
        _downloading.seconds(entering=-1)
