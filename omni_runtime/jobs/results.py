"""A job's results.jsonl. A row is done once its line is there, which is after its files are."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..request.transcript_formats import TIMED_FORMATS
from .folder import OutputFolder, flush_to_disk

FORMAT_VERSION = 1
SUFFIXES = {"text": ".txt", "audio": ".wav"} | {name: f".{name}" for name in TIMED_FORMATS}
_LOG = "results.jsonl"
_LINE_START = b'{"version": 1, "id": '

Record = dict[str, Any]


def holds_results(folder: Path) -> bool:
    with suppress(OSError), (folder / _LOG).open("rb") as log:
        return b'"fingerprint"' in log.readline(2**16)
    return False


def files_of(record: Record) -> dict[str, str | None]:
    """Their names and hashes. Release 0.1.0 stored no hash, but a text's follows from the text."""
    hashes = {kind: record.get(f"{kind}_sha256") for kind in SUFFIXES}
    if hashes["text"] is None and isinstance(text := record.get("text"), str):
        hashes["text"] = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    names = {kind: record.get(f"{kind}_file") for kind in SUFFIXES}
    return {Path(str(name)).name: hashes[kind] for kind, name in names.items() if name}


class Results:
    def __init__(self, folder: OutputFolder) -> None:
        self.folder, self.log = folder, folder.path / _LOG

    def succeeded(self) -> Iterator[Record]:
        if self.folder.is_taken(_LOG):
            with self.log.open("rb") as log:
                records = (self._parse(line, number) for number, line in enumerate(log, 1))
                yield from (record for record in records if record and record["error"] is None)

    def _parse(self, line: bytes, number: int) -> Record | None:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
            if _is_torn(line) or not line.strip():
                return None
        if isinstance(record, dict) and record.get("version") not in (None, FORMAT_VERSION):
            raise InputError(f"{self.log} is in the format of a later release of omni-runtime")
        keys = {"version", "id", "fingerprint", "error"}
        if (
            not isinstance(record, dict)
            or keys - {*record}
            or not isinstance(record["id"], str | None)
        ):
            raise InputError(
                f"{self.log}, line {number}, is no result; delete it, or use another --output-dir"
            )
        return record

    def rewrite(self, records: Iterable[Record]) -> None:
        """Whole or not at all."""

        def write(path: Path) -> None:
            with path.open("wb") as log:
                log.writelines(map(_line, records))

        self.folder.draft(_LOG, write).path.replace(self.log)

    def append(self, record: Record) -> None:
        with self.log.open("ab") as log:
            log.write(_line({"version": FORMAT_VERSION} | record))

    def flush(self) -> None:
        flush_to_disk(self.log)


def _is_torn(line: bytes) -> bool:
    """Whether a job was killed while it wrote this. A power cut may leave zeros."""
    start = line.partition(b"\0")[0][: len(_LINE_START)]
    return not line.endswith(b"\n") and _LINE_START.startswith(start)


def _line(record: Record) -> bytes:
    # JSON has no NaN or infinity, though Python reads and writes them.
    strict = json.loads(json.dumps(record), parse_constant=lambda _: None)
    text = json.dumps(strict, ensure_ascii=False)
    # Some readers end a line at these, too. A lone surrogate becomes its JSON escape.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"
