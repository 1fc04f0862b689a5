"""What is left of a job, and which files are in its way. Finding that out changes nothing."""

import json
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from ..errors import InputError
from ..request.prompts import ParsedPrompt
from .contents import PARALLEL_READS
from .cuts import why_cut
from .fingerprints import Fingerprints
from .names import Stems
from .requests import Requests
from .results import SUFFIXES, Record, Results, files_of
from .rows import Row
from .transcripts import timed_formats

_Compared = tuple[Row, ParsedPrompt | None, str | None, bool]


@dataclass
class Plan:
    total: int = 0
    done: set[str] = field(default_factory=set)
    cuts: Counter[str] = field(default_factory=Counter)
    """How many of the rows that are done were cut short, by cause."""
    updates: dict[str, Record] = field(default_factory=dict)
    """For the rows that are done, but have moved or have other metadata."""
    redo: set[str] = field(default_factory=set)
    remove: dict[str, str] = field(default_factory=dict)
    """The files of those rows that are the job's own, and their hashes."""
    set_aside: dict[str, str] = field(default_factory=dict)
    """Files that the job may not destroy, each with the reason."""
    stems: Stems = field(default_factory=Stems)


class _Stored(NamedTuple):
    fingerprint: str
    labels: int
    files: dict[str, str | None]
    cut: str | None


class Survey:
    def __init__(
        self, requests: Requests, fingerprints: Fingerprints, results: Results, outputs: list[str]
    ) -> None:
        self._requests, self._fingerprints, self._outputs = requests, fingerprints, outputs
        self._results, self._folder = results, results.folder
        self._stored: dict[str | None, _Stored] = {}
        self._plan = Plan()

    def plan(self, redo_changed: bool) -> Plan:
        """A bad input file, a stale result or a file in the way fails it, before models load."""
        plan, source = self._plan, self._requests.source
        if source.resolve() == self._results.log.resolve():
            raise InputError("--input cannot be the job's own results")
        self._read_results()
        rows = tqdm(self._compared(), "Checking", unit="row", delay=3, leave=False, disable=None)
        for row, parsed, change, is_readable in rows:
            plan.total += 1
            if row.id is None:
                continue
            if change and not redo_changed:
                raise self._error(
                    row,
                    f"{self._results.log} has a result for the id '{row.id}', but for {change}. "
                    "Use another --output-dir, or pass --redo-changed to replace such results",
                )
            stored = self._stored.get(row.id)
            if stored and not change and all(map(self._folder.is_taken, stored.files)):
                self._keep(row, row.id, stored)
                continue
            if stored:
                self._replace(row.id, stored, is_readable)
            self._make_way(row, plan.stems.of(row.id), parsed)
        if not plan.total:
            raise InputError(f"'{source}' holds no prompts or media")
        return plan

    def _read_results(self) -> None:
        named: set[str] = set()
        for record in self._results.succeeded():
            files, labels = files_of(record), _labels(record.get("source"), record.get("metadata"))
            fingerprint = str(record["fingerprint"])
            self._stored[record["id"]] = _Stored(fingerprint, labels, files, why_cut(record))
            named.update(files)
            for name in files:
                self._plan.stems.keep(record["id"], Path(name).stem)
        for name, sha256 in self._folder.noted_files():
            if name not in named and self._folder.holds(name, sha256):
                self._plan.set_aside[name] = "an unfinished job left it"

    def _compared(self) -> Iterator[_Compared]:
        """In parallel, in order, and lazily, which `Executor.map` is not."""
        pending: deque[Future[_Compared]] = deque()
        pool = ThreadPoolExecutor(PARALLEL_READS)
        try:
            for row, request in self._requests:
                pending.append(pool.submit(self._compare, row, request[0] if request else None))
                if len(pending) == PARALLEL_READS:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        finally:
            pool.shutdown(wait=False)  # After an error or Ctrl-C, downloads may be under way.

    def _compare(self, row: Row, parsed: ParsedPrompt | None) -> _Compared:
        if row.id is None or row.id not in self._stored:
            return row, parsed, None, True
        fingerprint = self._stored[row.id].fingerprint
        return row, parsed, *self._fingerprints.compare(fingerprint, row, parsed)

    def _keep(self, row: Row, row_id: str, stored: _Stored) -> None:
        self._plan.done.add(row_id)
        if stored.cut:
            self._plan.cuts[stored.cut] += 1
        if stored.labels != _labels(row.place, metadata := row.fields.get("metadata")):
            self._plan.updates[row_id] = {"source": row.place, "metadata": metadata}

    def _replace(self, row_id: str, stored: _Stored, is_readable: bool) -> None:
        self._plan.redo.add(row_id)
        for name, sha256 in stored.files.items():
            if sha256 is None:
                if self._folder.is_plain_file(name):
                    self._plan.set_aside[name] = "its line has no hash to show that it is unchanged"
            elif self._folder.holds(name, sha256):
                if is_readable:
                    self._plan.remove[name] = sha256
                else:
                    self._plan.set_aside[name] = "its row cannot be done again as it is"

    def _make_way(self, row: Row, stem: str, parsed: ParsedPrompt | None) -> None:
        plan, stored = self._plan, self._stored.get(row.id)
        outputs = [] if parsed is None else parsed.modalities or self._outputs
        outputs = outputs and [*outputs, *timed_formats(row.fields)]
        for kind, suffix in SUFFIXES.items():
            name, path = stem + suffix, self._folder.path / f"{stem}{suffix}"
            is_leaving = name in plan.remove or name in plan.set_aside
            if not (is_leaving or (kind in outputs and self._folder.is_taken(name))):
                continue
            if self._is_input(path, parsed):
                problem = "which it reads; use another --output-dir"
            elif is_leaving:
                continue
            elif stored and name in stored.files:
                problem = "which has changed since the job wrote it; move that file away"
            elif self._folder.may_hold_unnoted_files and self._folder.is_plain_file(name):
                plan.set_aside[name] = "an unfinished job may have left it"
                continue
            else:
                problem = "which no result names; move that file away, or use another --output-dir"
            raise self._error(row, f"its result would overwrite {path}, {problem}")

    def _is_input(self, path: Path, parsed: ParsedPrompt | None) -> bool:
        inputs = [self._requests.source]
        if parsed:
            inputs += [parsed.voice, *parsed.prompt.media_items()]
        for source in inputs:
            with suppress(OSError, ValueError):
                if isinstance(source, str | Path) and path.samefile(source):
                    return True
        return False

    def _error(self, row: Row, message: str) -> InputError:
        return InputError(f"{self._requests.source}, {row.place}: {message}")


def _labels(source: object, metadata: object) -> int:
    return hash(json.dumps([source, metadata]))
