"""A job's rows, read lazily from a text file, a JSON Lines file or a folder of media."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..media.kinds import kind_of
from ..media.pdf import is_pdf
from ..text_files import read_lines
from .results import holds_results

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".json")
_DOCUMENT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".rtf", ".docx")
_NOT_JSON = "it is not valid JSON"
_INVISIBLE = " \t\ufeff\u200b\u200c\u200d\u2060"
_SUFFIXES = {
    "image": "jpg jpeg jfif png webp gif tif tiff bmp heic heif avif pdf",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff wma",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp",
}


@dataclass(frozen=True)
class Row:
    id: str | None
    """None if it has none that can be used. It then has an `error`."""
    place: str
    """Where a person finds it, such as "line 7"."""
    fields: dict[str, Any]
    """As in a JSON Lines file, but for the id."""
    error: str | None = None


def given(values: dict[str, Any]) -> dict[str, Any]:
    """A null counts as left out."""
    return {key: value for key, value in values.items() if value is not None}


def file_rows(path: Path) -> Iterator[Row]:
    """A row without an id gets its number among the rows."""
    if not path.is_file():
        raise InputError(f"--input: '{path}' is not a regular file or a folder")
    if path.suffix.lower() in _DOCUMENT_SUFFIXES or is_document(path):
        raise InputError(
            f"--input: '{path}' is a table or a document; save it as plain text or as JSON Lines"
        )
    stripped = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1))
    lines = (entry for entry in stripped if entry[1].strip(_INVISIBLE))
    first = list(islice(lines, 3))
    is_json = _is_json_lines(path, [line for _, line in first])
    for count, (number, line) in enumerate(chain(first, lines), 1):
        row = Row(f"{count:06d}", f"line {number}", {"text": line})
        yield _json_row(row, line) if is_json else row


def _is_json_lines(path: Path, first_lines: list[str]) -> bool:
    def is_object(line: str) -> bool:
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(line), dict)
        return False

    if path.suffix.lower() not in _JSON_SUFFIXES:
        return any(map(is_object, first_lines))
    if first_lines and (first_lines[0] in ("{", "[") or first_lines[0].startswith("[{")):
        raise InputError(f"{path} is one JSON document; write one request on each line instead")
    return True


def _json_row(row: Row, line: str) -> Row:
    try:
        fields = json.loads(line, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        return Row(None, row.place, {}, f"{_NOT_JSON}: {error.msg} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return Row(None, row.place, {}, f"{_NOT_JSON}: {error}")
    if isinstance(fields, str):
        return Row(row.id, row.place, {"text": fields})
    if not isinstance(fields, dict):
        return Row(None, row.place, {}, "it must be a JSON object or a string")
    own_id = fields.pop("id", None)
    if own_id is not None and (type(own_id) not in (str, int) or own_id == ""):
        return Row(None, row.place, {}, f"'id' must be a string or a whole number, not {own_id!r}")
    return Row(row.id if own_id is None else str(own_id), row.place, fields)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"duplicate key '{key}'")
        fields[key] = value
    return fields


def folder_rows(folder: Path, question: str, output_dir: Path) -> Iterator[Row]:
    """One for each media file, in subfolders too. Its id is its path in the folder."""
    visited = {output_dir.resolve()}
    if folder.resolve() in visited:
        raise InputError("--output-dir must not be the folder that is read")

    def is_input(path: Path) -> bool:
        is_new = path.resolve() not in visited  # Links may lead in a circle.
        return path.name[0] != "." and is_new and not holds_results(path)

    errors: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if is_input(Path(parent, name)))
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            name = path.relative_to(folder).as_posix()
            # A broken file is read as what its name says, so that it fails with its own cause.
            if kind := (path.is_file() and kind_of(path)) or _kind_by_name(path):
                yield Row(name, name, {"text": question, kind: f"./{name}"})
    for error in errors:
        yield Row(None, str(error.filename), {}, f"cannot list the folder: {error.strerror}")


def document_rows(path: Path, question: str) -> Iterator[Row]:
    """The one row that a folder with only this PDF would give."""
    yield Row(path.name, path.name, {"text": question, "image": f"./{path.name}"})


def is_document(path: Path) -> bool:
    """Also by its name, or the lines of a failed download would be taken for prompts."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".pdf" or is_pdf(file)
    return False


def _kind_by_name(path: Path) -> str | None:
    suffix = path.suffix[1:].lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes.split()), None)
