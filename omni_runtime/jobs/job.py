"""Runs a job's rows, a bounded number at a time, and stores each result as it finishes.

Its steps are in such an order that it may be killed at any moment, and run again.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tqdm.auto import tqdm

from ..api.omni import Omni
from ..errors import EngineGenerateError, InputError
from ..request.outputs import OmniRequestOutput
from .cuts import ending_of, why_cut
from .fingerprints import Fingerprints
from .folder import Draft
from .requests import Request, Requests
from .results import SUFFIXES, Record, Results
from .rows import Row
from .survey import Plan, Survey
from .transcripts import timed_formats, what_was_heard

_Start = Callable[[], AbstractContextManager[Omni]]


@dataclass(frozen=True)
class _Answer:
    about_row: Record
    reply: Record
    drafts: list[Draft]


@dataclass(frozen=True)
class Job:
    requests: Requests
    fingerprints: Fingerprints
    results: Results
    outputs: list[str]
    """For the rows that name none."""

    def run(self, start_engine: _Start, max_in_flight: int, redo_changed: bool) -> int:
        """Returns how many rows failed."""
        survey = Survey(self.requests, self.fingerprints, self.results, self.outputs)
        plan, counts = survey.plan(redo_changed), Counter[bool]()
        before = len(plan.done)
        try:
            if before == plan.total:
                self._clear_the_way(plan)
            else:
                # The pool closes last, as the others end the calls that its threads wait in.
                with (
                    ThreadPoolExecutor(max_in_flight) as pool,
                    start_engine() as omni,
                    closing(self.fingerprints.contents),
                ):
                    self._clear_the_way(plan)
                    answers = self._answers(omni, pool, plan, max_in_flight)
                    for answer in tqdm(answers, total=plan.total, initial=before, disable=None):
                        record = self._store(answer)
                        counts[record["error"] is None] += 1
                        if cause := why_cut(record):
                            plan.cuts[cause] += 1
        finally:
            left = plan.total - before - counts.total()
            for cause, count in plan.cuts.items():
                _say(f"warning: in {count} row(s), {cause}")
            print(
                f"{counts[True]} row(s) done, {before} done before, {counts[False]} failed"
                + f", {left} left for a rerun" * (left > 0)
                + f"; {plan.cuts.total()} of those done were cut short" * bool(plan.cuts)
                + f". See {self.results.log}",
                file=sys.stderr,
            )
        self.results.flush()
        self.results.folder.tidy()
        if left:
            raise InputError(f"'{self.requests.source}' changed while the job ran; run it again")
        return counts[False]

    def _clear_the_way(self, plan: Plan) -> None:
        """The files go before their lines do, as only its line shows that a file is the job's."""
        folder = self.results.folder
        for name, reason in plan.set_aside.items():
            if folder.is_plain_file(name):
                _say(f"moved {name} to {folder.set_aside(name)}, as {reason}")
        for name, sha256 in plan.remove.items():
            if folder.holds(name, sha256):  # It may have been edited while the models loaded.
                (folder.path / name).unlink()
        kept = (record for record in self.results.succeeded() if record["id"] not in plan.redo)
        self.results.rewrite(record | plan.updates.get(record["id"], {}) for record in kept)
        folder.tidy()

    def _store(self, answer: _Answer) -> Record:
        try:
            self.results.folder.put_in_place(answer.drafts)
            record = answer.about_row | answer.reply
        except InputError as error:
            record = answer.about_row | {"error": str(error)}
        self.results.append(record)
        if record["error"] is not None:
            _say(f"{record['source']}: {record['error']}")
        return record

    def _answers(
        self, omni: Omni, pool: ThreadPoolExecutor, plan: Plan, max_in_flight: int
    ) -> Iterator[_Answer]:
        todo = (entry for entry in self.requests if entry[0].id not in plan.done)
        live: set[Future[_Answer]] = set()
        while True:
            for row, request in islice(todo, max_in_flight - len(live)):
                stem = "" if row.id is None else plan.stems.of(row.id)
                live.add(pool.submit(self._answer, omni, row, request, stem))
            if not live:
                return
            finished, live = wait(live, return_when=FIRST_COMPLETED)
            # If the engine has died, the rows that made it are stored before that is raised.
            for future in sorted(finished, key=lambda future: future.exception() is not None):
                yield future.result()

    def _answer(self, omni: Omni, row: Row, request: Request | None, stem: str) -> _Answer:
        error, media, items = row.error, list[str](), list[OmniRequestOutput]()
        try:
            if request is not None:
                media, items = self._generate(omni, request)
        except (InputError, EngineGenerateError) as failure:
            error = str(failure).removeprefix("prompt 0: ")
        about_row: Record = {"id": row.id, "source": row.place, "error": error}
        about_row["fingerprint"] = self.fingerprints.of(row, request[0] if request else None, media)
        if "metadata" in row.fields:
            about_row["metadata"] = row.fields["metadata"]
        reply: Record = {}
        drafts = []
        for item in items:
            for kind in (item.final_output_type, *timed_formats(row.fields)):
                drafts.append(draft := self.results.folder.draft(stem + SUFFIXES[kind], item.save))
                reply |= {f"{kind}_file": draft.name, f"{kind}_sha256": draft.sha256}
            if item.audio is None:
                reply |= _what_was_written(item)
            else:
                reply["audio_seconds"] = round(item.metrics["audio_duration_s"], 3)
            reply |= ending_of(item) | what_was_heard(item, row.fields)
        if drafts:
            self.results.folder.note(drafts)
        return _Answer(about_row, reply, drafts)

    def _generate(self, omni: Omni, request: Request) -> tuple[list[str], list[OmniRequestOutput]]:
        (parsed, sampling), contents = request, self.fingerprints.contents
        limits = omni.deploy_config.stages[0].media_io_kwargs
        timeout = parsed.timeout or omni.deploy_config.pipeline.request_timeout
        with contents.downloaded(parsed, limits, timeout) as parsed:
            # Hashed first: if a file changes meanwhile, the next run sees the result as stale.
            media = contents.of_request(parsed, limits)
            prompts: list[Any] = [parsed]
            return media, omni.generate(prompts, sampling, use_tqdm=False)


def _what_was_written(item: OmniRequestOutput) -> Record:
    """A call has the keys with which a later row's history takes it."""
    calls = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in item.tool_calls]
    beside = {"tool_calls": calls, "reasoning": item.reasoning}
    return {"text": item.text} | {key: value for key, value in beside.items() if value}


def _say(message: str) -> None:
    tqdm.write(f"omni-runtime: {message}", sys.stderr)
