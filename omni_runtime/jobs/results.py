"""A job's output folder. It is in order at any moment, so the job may be killed and rerun."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Self

from ..errors import InputError

FORMAT_VERSION = 1
_LOG, _PARTIAL = "results.jsonl", ".partial"
_FILE_KEYS = ("text_file", "audio_file")
_MAX_STEM_BYTES = 120

Record = dict[str, Any]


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
        shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)
        os.close(self._lock)

    def done(self) -> Iterator[Record]:
        """The stored rows that succeeded and still have their files."""
        if not self.log.exists():
            return
        with self.log.open("rb") as log:
            for number, line in enumerate(log, 1):
                record = self._parse(line, number)
                if (
                    record
                    and record["error"] is None
                    and all(map(Path.exists, self._files(record)))
                ):
                    yield record

    def _files(self, record: Record) -> list[Path]:
        return [self.folder / record[key] for key in _FILE_KEYS if record.get(key)]

    def _parse(self, line: bytes, number: int) -> Record | None:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
            if not line.strip() or (line[:1] == b"{" and not line.endswith(b"\n")):
                return None  # The job was killed while it wrote this.
        if not isinstance(record, dict) or not {"version", "id", "fingerprint", "error"} <= {
            *record
        }:
            raise InputError(f"{self.log}, line {number}, is no result; use another --output-dir")
        if record["version"] != FORMAT_VERSION:
            raise InputError(f"{self.log} is in the format of a later release of omni-runtime")
        return record

    def start(self, redo: Collection[str], reserved: Path) -> None:
        """Keep what is done, but for the rows in `redo`. No result will overwrite `reserved`."""

        def rewrite(path: Path) -> None:
            with path.open("wb") as log:
                for record in self.done():
                    if record["id"] not in redo:
                        self._stems.update(file.stem.casefold() for file in self._files(record))
                        log.write(_line(record))

        if reserved.resolve() == self.log.resolve():
            raise InputError(f"--input cannot be the job's own {_LOG}")
        if reserved.resolve().parent == self.folder.resolve():
            self._stems.add(reserved.stem.casefold())
        (self.folder / _PARTIAL).mkdir(exist_ok=True)
        self.write_file(_LOG, rewrite)

    def claim_stem(self, row_id: str) -> str:
        """A file name for the row that is inside the folder, and no other row's on any system."""
        stem = (
            re.sub(r"[^\w.-]|^[.-]", "_", row_id).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        )
        if stem != row_id or stem.casefold() in self._stems:
            stem += "-" + hashlib.sha256(row_id.encode(errors="surrogatepass")).hexdigest()[:10]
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


def _line(record: Record) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    # Some readers end a line at these, too. A lone surrogate becomes its JSON escape.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"
