"""Runs a job's rows, a bounded number at a time, and stores each result as it finishes."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..api.omni import Omni
from ..errors import EngineGenerateError, InputError
from .requests import Shared, build_request
from .results import Record, Results
from .rows import Row


@dataclass(frozen=True)
class Job:
    source: Path
    read_rows: Callable[[], Iterator[Row]]
    shared: Shared
    results: Results

    def run(self, start_engine: Callable[[], Omni], max_in_flight: int, redo_changed: bool) -> int:
        """Returns how many rows failed."""
        done, total = self._survey(redo_changed)
        failed = 0
        if total > len(done):
            todo = (row for row in self._unique_rows() if row.error or row.id not in done)
            # The engine closes first, which ends the calls that the pool's threads are waiting in.
            with ThreadPoolExecutor(max_in_flight) as pool, start_engine() as omni:
                records = self._answers(omni, pool, todo, max_in_flight)
                for record in tqdm(
                    records, total=total, initial=len(done), unit="row", disable=None
                ):
                    self.results.append(record)
                    if record["error"] is not None:
                        failed += 1
                        tqdm.write(
                            f"omni-runtime: {record['source']}: {record['error']}", sys.stderr
                        )
        print(
            f"{total - failed - len(done)} row(s) done, {len(done)} done before, {failed} failed. "
            f"See {self.results.log}",
            file=sys.stderr,
        )
        return failed

    def _unique_rows(self) -> Iterator[Row]:
        places: dict[str, str] = {}
        for row in self.read_rows():
            if row.error is None and (first := places.setdefault(row.id, row.place)) != row.place:
                row = replace(row, error=f"its id '{row.id}' is that of {first} too")
            yield row

    def _survey(self, redo_changed: bool) -> tuple[set[str], int]:
        """The ids that are done, and the number of rows. A bad file fails before models load."""
        stored = {record["id"]: record["fingerprint"] for record in self.results.done()}
        done, changed, total = set(), set(), 0
        for row in self._unique_rows():
            total += 1
            if row.error or row.id not in stored:
                continue
            if stored[row.id] == self.shared.fingerprint(row):
                done.add(row.id)
            elif redo_changed:
                changed.add(row.id)
            else:
                raise InputError(
                    f"{self.source}, {row.place}: {self.results.log} has a result for the id "
                    f"'{row.id}', but for another request or other flags. Use another "
                    "--output-dir, or pass --redo-changed to replace such results"
                )
        if not total:
            raise InputError(f"'{self.source}' holds no prompts or media")
        self.results.start(changed, reserved=self.source)
        return done, total

    def _answers(
        self, omni: Omni, pool: ThreadPoolExecutor, rows: Iterator[Row], max_in_flight: int
    ) -> Iterator[Record]:
        live: set[Future[Record]] = set()
        while True:
            for row in islice(rows, max_in_flight - len(live)):
                stem = "" if row.error else self.results.claim_stem(row.id)
                live.add(pool.submit(self._answer, omni, row, stem))
            if not live:
                return
            finished, live = wait(live, return_when=FIRST_COMPLETED)
            # If the engine has died, the rows that made it are stored before that is raised.
            for future in sorted(finished, key=lambda future: future.exception() is not None):
                yield future.result()

    def _answer(self, omni: Omni, row: Row, stem: str) -> Record:
        record: Record = {"id": row.id, "source": row.place, "error": row.error}
        record["fingerprint"] = self.shared.fingerprint(row)
        if "metadata" in row.fields:
            record["metadata"] = row.fields["metadata"]
        if row.error:
            return record
        folder = self.source if self.source.is_dir() else self.source.parent
        try:
            prompt: Any
            prompt, sampling = build_request(row.fields, folder, self.shared)
            items = omni.generate([prompt], sampling, use_tqdm=False)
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
