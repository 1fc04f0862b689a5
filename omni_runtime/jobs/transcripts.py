"""Rows that ask for a transcript, and what a result says of the sound that was heard."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..errors import InputError, suggest
from ..request.outputs import OmniRequestOutput
from ..request.transcript_formats import TIMED_FORMATS
from .results import Record
from .rows import Row, given

FORMATS = ("text", *TIMED_FORMATS)


def timed_formats(fields: dict[str, Any]) -> list[str]:
    """The files that a row wants beside its text."""
    if (asked := fields.get("formats")) is None:
        return []
    if fields.get("transcribe") is None:
        raise InputError("'formats' goes only with 'transcribe'")
    names = asked if isinstance(asked, list) else [asked]
    for name in names:
        if name not in FORMATS:
            raise InputError(f"unknown format {name!r:.100}; {suggest(name, FORMATS)}")
    return [name for name in TIMED_FORMATS if name in names]


def as_transcriptions(rows: Iterable[Row], usual: Record, of_folder: bool) -> Iterator[Row]:
    """A folder's clips and videos, and a file's lines, as clips. A row's own keys beat `usual`."""
    for row in rows:
        fields = given(row.fields)
        if of_folder and fields:
            if "image" in fields:
                continue
            fields = {"transcribe": fields.get("audio") or fields["video"]}
        elif fields.keys() == {"text"}:
            fields = {"transcribe": fields["text"]}
        error = row.error or (None if "transcribe" in fields else "it has no 'transcribe'")
        yield replace(row, fields=usual | fields, error=error)


def what_was_heard(item: OmniRequestOutput, fields: dict[str, Any]) -> Record:
    record: Record = {"heard": item.heard} if item.heard else {}
    if transcript := item.transcript:
        record |= {"language": transcript.language, "duration": transcript.duration}
        if fields.get("timestamps") or timed_formats(fields):
            keys = ("start", "end", "text", "language")
            record["segments"] = [{k: getattr(s, k) for k in keys} for s in transcript.segments]
    return record
