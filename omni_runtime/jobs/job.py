"""Runs a job's rows, a bounded number at a time, and stores each result as it finishes."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..api.omni import Omni
from ..errors import EngineGenerateError, InputError
from ..sampling_params import SamplingParams
from .requests import Shared, build_request, media_fingerprint
from .results import Record, Results
from .rows import Row


@dataclass
class _Survey:
    total: int = 0
    done: set[str] = field(default_factory=set)
    redo: set[str] = field(default_factory=set)
    updates: dict[str, Record] = field(default_factory=dict)
    """For the rows that are done, but have moved or have other metadata."""


@dataclass(frozen=True)
class Job:
    source: Path
    read_rows: Callable[[], Iterator[Row]]
    shared: Shared
    results: Results

    def run(
        self,
        start_engine: Callable[[], AbstractContextManager[Omni]],
        max_in_flight: int,
        redo_changed: bool,
    ) -> int:
        """Returns how many rows failed."""
        survey, counts = self._survey(redo_changed), Counter[bool]()
        before = len(survey.done)
        try:
            if before == survey.total:
                self.results.start(survey.redo, survey.updates)
            else:
                # The engine closes first, which ends the calls that the pool's threads wait in.
                with ThreadPoolExecutor(max_in_flight) as pool, start_engine() as omni:
                    self.results.start(survey.redo, survey.updates)
                    todo = (row for row in self._unique_rows() if row.id not in survey.done)
                    records = self._answers(omni, pool, todo, max_in_flight)
                    for record in tqdm(records, total=survey.total, initial=before, disable=None):
                        self._store(record)
                        counts[record["error"] is None] += 1
        finally:
            left = survey.total - before - counts.total()
            print(
                f"{counts[True]} row(s) done, {before} done before, {counts[False]} failed"
                + f", {left} left for a rerun" * (left > 0)
                + f". See {self.results.log}",
                file=sys.stderr,
            )
        self.results.finish()
        if left:
            raise InputError(f"'{self.source}' changed while the job ran; run it again")
        return counts[False]

    def _store(self, record: Record) -> None:
        self.results.append(record)
        if record["error"] is not None:
            tqdm.write(f"omni-runtime: {record['source']}: {record['error']}", sys.stderr)

    def _unique_rows(self) -> Iterator[Row]:
        places: dict[str, str] = {}
        for row in self.read_rows():
            if row.id is not None and (first := places.setdefault(row.id, row.place)) != row.place:
                row = replace(row, id=None, error=f"its id '{row.id}' is that of {first} too")
            yield row

    def _survey(self, redo_changed: bool) -> _Survey:
        """What is left to do. It changes nothing, and a bad file fails it before models load."""
        if self.source.resolve() == self.results.log.resolve():
            raise InputError("--input cannot be the job's own results")
        stored = {
            record["id"]: (record["fingerprint"], _labels(record), self.results.has_files(record))
            for record in self.results.succeeded()
        }
        survey = _Survey()
        for row in self._unique_rows():
            survey.total += 1
            if row.id is None:
                continue
            if row.id not in stored:
                if path := self.results.foreign_file(row.id):
                    raise InputError(
                        f"{self.source}, {row.place}: its result would overwrite {path}; "
                        "use another --output-dir"
                    )
                continue
            (fingerprint, labels, has_files), record = stored[row.id], self._describe(row)[0]
            # Media that have been moved away leave their part of it empty.
            is_same = str(fingerprint).startswith(record["fingerprint"])
            if not is_same and not redo_changed:
                raise InputError(
                    f"{self.source}, {row.place}: {self.results.log} has a result for the id "
                    f"'{row.id}', but for another request, other media or other flags. Use another "
                    "--output-dir, or pass --redo-changed to replace such results"
                )
            (survey.done if is_same and has_files else survey.redo).add(row.id)
            if labels != _labels(record):
                survey.updates[row.id] = {key: record.get(key) for key in ("source", "metadata")}
        if not survey.total:
            raise InputError(f"'{self.source}' holds no prompts or media")
        return survey

    def _describe(self, row: Row) -> tuple[Record, tuple[Any, SamplingParams] | None]:
        """The start of its result, and its request if it makes one."""
        record: Record = {"id": row.id, "source": row.place, "error": row.error}
        request, folder = None, self.source if self.source.is_dir() else self.source.parent
        try:
            request = None if row.error else build_request(row.fields, folder, self.shared)
        except (TypeError, ValueError) as error:
            record["error"] = str(error)
        media = media_fingerprint(request[0]) if request else None
        record["fingerprint"] = f"{self.shared.fingerprint(row)}-{media or ''}"
        if "metadata" in row.fields:
            record["metadata"] = row.fields["metadata"]
        return record, request

    def _answers(
        self, omni: Omni, pool: ThreadPoolExecutor, rows: Iterator[Row], max_in_flight: int
    ) -> Iterator[Record]:
        live: set[Future[Record]] = set()
        while True:
            for row in islice(rows, max_in_flight - len(live)):
                stem = "" if row.id is None else self.results.claim_stem(row.id)
                live.add(pool.submit(self._answer, omni, row, stem))
            if not live:
                return
            finished, live = wait(live, return_when=FIRST_COMPLETED)
            # If the engine has died, the rows that made it are stored before that is raised.
            for future in sorted(finished, key=lambda future: future.exception() is not None):
                yield future.result()

    def _answer(self, omni: Omni, row: Row, stem: str) -> Record:
        record, request = self._describe(row)
        if request is None:
            return record
        try:
            items = omni.generate([request[0]], request[1], use_tqdm=False)
        except (InputError, EngineGenerateError) as error:
            return record | {"error": str(error).removeprefix("prompt 0: ")}
        for item in items:
            ending = item.outputs[0].finish_reason
            if item.audio is None:
                record |= {"text": item.text, "finish_reason": ending}
                record["text_file"] = self.results.write_file(f"{stem}.txt", item.save)
            else:
                seconds = round(item.metrics["audio_duration_s"], 3)
                record |= {"audio_seconds": seconds, "audio_finish_reason": ending}
                record["audio_file"] = self.results.write_file(f"{stem}.wav", item.save)
        return record


def _labels(record: Record) -> int:
    return hash(json.dumps([record.get("source"), record.get("metadata")]))
