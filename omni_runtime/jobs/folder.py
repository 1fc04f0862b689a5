"""Puts a job's files in its output folder, and never in the place of anyone else's.

A file is the job's only while it has the hash that was noted before it was put there.
"""

import errno
import hashlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from ..errors import InputError

_WORK, _ASIDE = ".omni-runtime-work", "set-aside"
# What an unfinished job of release 0.1.0 leaves. It did not note which files it wrote.
_WORK_WITHOUT_NOTES = ".omni-runtime-partial"
_DRAFT_NAME = re.compile(r"[0-9a-f]{32}\.(txt|wav|srt|vtt|jsonl?)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Draft:
    """A whole file that is not in its place yet."""

    name: str
    path: Path
    sha256: str


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._work = path, path / _WORK
        self._notes, self._noting = self._work / "written", threading.Lock()
        # A soft lock would outlive a job that is killed.
        self._lock = FileLock(self._work / "lock", timeout=0, fallback_to_soft=False)

    def __enter__(self) -> Self:
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another job is writing to '{self.path}'") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # Some network file systems have none.
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # While it is held, or it might be the next job's.
            Path(self._lock.lock_file).unlink()
        self._lock.release()
        with suppress(OSError):
            self._work.rmdir()

    def is_taken(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def is_plain_file(self, name: str) -> bool:
        return (self.path / name).is_file() and not (self.path / name).is_symlink()

    def holds(self, name: str, sha256: str) -> bool:
        return self.is_plain_file(name) and file_sha256(self.path / name) == sha256

    @property
    def may_hold_unnoted_files(self) -> bool:
        return (self.path / _WORK_WITHOUT_NOTES).is_dir()

    def noted_files(self) -> Iterator[tuple[str, str]]:
        """The name and hash of each file that was about to be put in place since `tidy`."""
        with suppress(FileNotFoundError), self._notes.open("rb") as notes:
            for line in notes:
                if found := re.fullmatch(rb"([0-9a-f]{64}) ([^/\\\0]+)\n", line):
                    yield found[2].decode(errors="replace"), found[1].decode()

    def draft(self, name: str, write: Callable[[Path], object]) -> Draft:
        """Safe to call from any thread, as is `note`."""
        path = self._work / f"{uuid.uuid4().hex}{Path(name).suffix}"
        write(path)
        flush_to_disk(path)
        return Draft(name, path, file_sha256(path))

    def note(self, drafts: list[Draft]) -> None:
        with self._noting, self._notes.open("ab") as notes:
            notes.write("".join(f"{draft.sha256} {draft.name}\n" for draft in drafts).encode())
        flush_to_disk(self._notes)

    def put_in_place(self, drafts: list[Draft]) -> None:
        """Raises `InputError` if a name is taken."""
        for draft in drafts:
            if self.is_taken(draft.name):
                raise InputError(f"its result would overwrite {self.path / draft.name}")
        for draft in drafts:
            draft.path.rename(self.path / draft.name)

    def set_aside(self, name: str) -> Path:
        path, aside = self.path / name, self.path / _ASIDE
        aside.mkdir(exist_ok=True)
        names = (name if n == 1 else f"{path.stem} ({n}){path.suffix}" for n in count(1))
        return path.rename(next(aside / new for new in names if not os.path.lexists(aside / new)))

    def tidy(self) -> None:
        """Forget the notes, and remove the drafts that were never put in place."""
        self._notes.unlink(missing_ok=True)
        for path in [*self._work.glob("*"), *(self.path / _WORK_WITHOUT_NOTES).glob("*")]:
            if _DRAFT_NAME.fullmatch(path.name):
                path.unlink()
        with suppress(OSError):
            (self.path / _WORK_WITHOUT_NOTES).rmdir()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only what is open for writing.
        os.fsync(file.fileno())
