"""From a row's fields and the command's flags to a request."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from ..media.sources import local_path
from ..prompts import MEDIA_KINDS, PROMPT_FORMS, PROMPT_KEYS, ParsedPrompt, parse_prompt
from ..sampling_params import SamplingParams
from .rows import Row

_KEYS = (*PROMPT_KEYS, *MEDIA_KINDS, "id", "text", "sampling_params", "metadata")
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class Shared:
    """What the command line gives every row."""

    media: list[dict[str, str]]
    voice: str | None
    processor_kwargs: dict[str, Any]
    sampling: dict[str, Any]
    pipeline: list[Any]
    """The flags that choose the model and its outputs."""

    def fingerprint(self, row: Row) -> str:
        """Tells whether a stored result answers this row. It is stored, so it must not change."""
        given = [self.media, self.voice, self.processor_kwargs, self.sampling, self.pipeline]
        fields = {key: value for key, value in row.fields.items() if key != "metadata"}
        return hashlib.sha256(json.dumps([fields, given], sort_keys=True).encode()).hexdigest()[:16]


def build_request(
    fields: dict[str, Any], folder: Path, shared: Shared
) -> tuple[ParsedPrompt, SamplingParams]:
    """The row's paths are relative to `folder`, and the command's to the working directory."""
    for key in fields:
        if key not in _KEYS:
            raise InputError(f"unknown key '{key}'; {suggest(key, _KEYS)}")
    row = {key: value for key, value in fields.items() if value is not None and key != "metadata"}
    sampling, options = row.pop("sampling_params", {}), row.get("mm_processor_kwargs", {})
    if not isinstance(sampling, dict) or not isinstance(options, dict):
        raise InputError("'sampling_params' and 'mm_processor_kwargs' must be JSON objects")
    sampling = {key: value for key, value in sampling.items() if value is not None}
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
    is_plain = "prompt" in row and "multi_modal_data" not in row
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
    return replace(parsed, prompt=prompt), SamplingParams(**shared.sampling | sampling)


def media_fingerprint(parsed: ParsedPrompt) -> str | None:
    """Tells files of one name apart, by their sizes and their ends. None if one is not there."""
    digest = hashlib.sha256()
    for path in (item for items in parsed.prompt.media.values() for item in items):
        if isinstance(path, Path):
            if not _exists(path):
                return None
            try:
                with path.open("rb") as file:
                    digest.update(file.read(_SAMPLE_BYTES))
                    file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - _SAMPLE_BYTES))
                    digest.update(file.read() + str(size).encode())
            except (OSError, ValueError):
                return None
    return digest.hexdigest()[:16]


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
