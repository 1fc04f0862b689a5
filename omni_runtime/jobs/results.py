"""A job's output folder. It is in order at any moment, so the job may be killed and rerun."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import unicodedata
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ..errors import InputError

FORMAT_VERSION = 1
_LOG, _PARTIAL = "results.jsonl", ".omni-runtime-partial"
_FILE_KEYS = ("text_file", "audio_file")
_MAX_STEM_BYTES = 120

Record = dict[str, Any]


def holds_results(folder: Path) -> bool:
    with suppress(OSError), (folder / _LOG).open("rb") as log:
        return b'"fingerprint"' in log.readline(4096)
    return False


class Results:
    """A row is done once its line is in results.jsonl, which is after its files are in place."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / _LOG
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY)
        self._stems: set[str] = set()

    def __enter__(self) -> Self:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"another job is writing to '{self.folder}'") from None
        except OSError:  # Some network file systems have no locks.
            pass
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def succeeded(self) -> Iterator[Record]:
        if self.log.exists():
            with self.log.open("rb") as log:
                records = (self._parse(line, number) for number, line in enumerate(log, 1))
                yield from (record for record in records if record and record["error"] is None)

    def files(self, record: Record) -> list[Path]:
        return [self.folder / Path(str(record[key])).name for key in _FILE_KEYS if record.get(key)]

    def has_files(self, record: Record) -> bool:
        return all(map(Path.exists, self.files(record)))

    def _parse(self, line: bytes, number: int) -> Record | None:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
            is_torn = not line.endswith(b"\n") and (number > 1 or line[:1] in b"{\0")
            if is_torn or not line.strip():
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

    def foreign_file(self, row_id: str) -> Path | None:
        """A file that this row, which has no result, would overwrite.

        After a job that did not finish, such a file is taken to be its own.
        """
        if (self.folder / _PARTIAL).exists():
            return None
        paths = (self.folder / f"{_safe_stem(row_id)}{suffix}" for suffix in (".txt", ".wav"))
        return next(filter(Path.exists, paths), None)

    def start(self, redo: Collection[str], updates: dict[str, Record]) -> None:
        """Keep what is done, but for the rows in `redo`. `updates` are new values, by id."""
        replaced = []

        def rewrite(path: Path) -> None:
            with path.open("wb") as log:
                for record in self.succeeded():
                    if record["id"] in redo:
                        replaced.extend(self.files(record))
                    else:
                        self._stems.update(file.stem.casefold() for file in self.files(record))
                        log.write(_line(record | updates.get(record["id"], {})))

        (self.folder / _PARTIAL).mkdir(exist_ok=True)
        self.write_file(_LOG, rewrite)
        for path in replaced:
            path.unlink(missing_ok=True)

    def finish(self) -> None:
        shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)

    def claim_stem(self, row_id: str) -> str:
        """A file name for the row that is inside the folder, and no other row's on any system."""
        stem = _safe_stem(row_id)
        if stem.casefold() in self._stems:
            stem += _hash_suffix(row_id)
        self._stems.add(stem.casefold())
        return stem

    def write_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Whole or not at all. Safe to call from any thread."""
        partial = self.folder / _PARTIAL / f"{uuid.uuid4().hex}{Path(name).suffix}"
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(self.folder / name)
        return name

    def append(self, record: Record) -> None:
        with self.log.open("ab") as log:
            log.write(_line({"version": FORMAT_VERSION} | record))


def _safe_stem(row_id: str) -> str:
    plain = "".join(
        c if c in " ._-" or unicodedata.category(c)[0] in "LMN" else "_" for c in row_id
    )
    stem = re.sub(r"^[ .-]", "_", plain).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return stem if stem == row_id else stem + _hash_suffix(row_id)


def _hash_suffix(row_id: str) -> str:
    return "-" + hashlib.sha256(row_id.encode(errors="surrogatepass")).hexdigest()[:10]


def _line(record: Record) -> bytes:
    # JSON has no NaN or infinity, though Python reads and writes them.
    strict = json.loads(json.dumps(record), parse_constant=lambda _: None)
    text = json.dumps(strict, ensure_ascii=False)
    # Some readers end a line at these, too. A lone surrogate becomes its JSON escape.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"
