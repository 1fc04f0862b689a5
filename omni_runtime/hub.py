"""Model files, from a folder or from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import ConfigError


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

    with _hub_errors(model):
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=SlowOnlyBar))


def model_file(model: str, name: str) -> Path:
    """One file of `model`."""
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise ConfigError(f"the folder '{model}' has no {name}")
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    with _hub_errors(model):
        return Path(hf_hub_download(model, name))


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        yield
    except (OSError, ValueError, EntryNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"'{model}' is not a folder, and could not be fetched from the hub: {cause}"
        ) from error
