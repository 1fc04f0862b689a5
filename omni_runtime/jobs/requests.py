"""From a row's fields and the command's flags to a request."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from ..media.sources import local_path
from ..request.prompts import MEDIA_KINDS, PROMPT_FORMS, PROMPT_KEYS, ParsedPrompt, parse_prompt
from ..request.sampling_params import SamplingParams
from .rows import Row, given
from .transcripts import timed_formats

_KEYS = (*PROMPT_KEYS, *MEDIA_KINDS, "id", "text", "sampling_params", "metadata", "formats")

Request = tuple[ParsedPrompt, SamplingParams]


@dataclass(frozen=True)
class Shared:
    """What the command line gives every row."""

    media: list[dict[str, str]]
    voice: str | None
    processor_kwargs: dict[str, Any]
    sampling: dict[str, Any]


@dataclass(frozen=True)
class Requests:
    """A job's rows, and the requests that they make."""

    source: Path
    read_rows: Callable[[], Iterator[Row]]
    shared: Shared

    def __iter__(self) -> Iterator[tuple[Row, Request | None]]:
        """A row that makes no request has an `error`."""
        folder = self.source if self.source.is_dir() else self.source.parent
        places: dict[str, str] = {}
        for row in self.read_rows():
            request = None
            if row.id is not None and (first := places.setdefault(row.id, row.place)) != row.place:
                row = replace(row, id=None, error=f"its id '{row.id}' is that of {first} too")
            try:
                request = None if row.error else build_request(row.fields, folder, self.shared)
            except (TypeError, ValueError) as error:
                row = replace(row, error=str(error))
            yield row, request


def build_request(fields: dict[str, Any], folder: Path, shared: Shared) -> Request:
    """The row's paths are relative to `folder`, and the command's to the working directory."""
    for key in fields:
        if key not in _KEYS:
            raise InputError(f"unknown key '{key}'; {suggest(key, _KEYS)}")
    row = given(fields | {"metadata": None, "formats": None})
    if timed_formats(fields):
        row["timestamps"] = True
    sampling, options = row.pop("sampling_params", {}), row.get("mm_processor_kwargs", {})
    if not isinstance(sampling, dict) or not isinstance(options, dict):
        raise InputError("'sampling_params' and 'mm_processor_kwargs' must be JSON objects")
    row["mm_processor_kwargs"] = shared.processor_kwargs | options
    row["voice"] = _voice(row["voice"], folder) if "voice" in row else shared.voice

    parts = [
        part | {part["type"]: _anchored(part[part["type"]], Path.cwd())} for part in shared.media
    ]
    for kind in (key for key in fields if key in MEDIA_KINDS and key in row):
        items = row.pop(kind)
        parts += [
            {"type": kind, kind: item} for item in (items if isinstance(items, list) else [items])
        ]
    is_plain = "prompt" in row and not row.keys() & {"multi_modal_data", "transcribe"}
    if parts or "text" in row:
        text = row.pop("text") if "text" in row else row.pop("prompt") if is_plain else ""
        if row.keys() & {"messages", "prompt", "prompt_token_ids", "multi_modal_data"}:
            raise InputError(
                "'text', 'image', 'audio' and 'video', and the flags for media, make one user "
                "turn; they do not go with 'messages' or a verbatim prompt"
            )
        content = [*parts, {"type": "text", "text": text}] if text != "" or not parts else parts
        row["messages"] = [{"role": "user", "content": content}]
    if not row.keys() & PROMPT_FORMS:
        raise InputError("it has no 'text', 'messages' or 'prompt'")
    parsed = parse_prompt(row)
    media = {kind: _anchored(items, folder) for kind, items in parsed.prompt.media.items()}
    prompt = replace(parsed.prompt, media=media, bare=is_plain and not parts)
    return replace(parsed, prompt=prompt), SamplingParams(**shared.sampling | given(sampling))


def _anchored(source: Any, folder: Path) -> Any:
    if isinstance(source, list):
        return [_anchored(item, folder) for item in source]
    if not isinstance(source, str) or (path := local_path(source)) is None:
        return source
    if "\\" in source and not _exists(folder / path):  # Written on Windows.
        path = Path(source.replace("\\", "/"))
    return (folder / path).absolute()


def _voice(voice: Any, folder: Path) -> Any:
    """A voice's name stays as it is."""
    path = _anchored(voice, folder)
    return path if isinstance(path, Path) and (path.suffix or _exists(path)) else voice


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's own raises on a name that is too long)
