"""Takes one stage through its messages and steps, on the thread that a `StageThread` lends it."""

import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

from ..errors import InputError, is_out_of_memory
from ..profiling.timeline import Recorder
from ..stage import Chunk, Request, Stage
from ..wire.messages import (
    CALLER,
    Abort,
    Ack,
    Address,
    Check,
    Crash,
    Failure,
    Keep,
    Lost,
    Message,
    Numbered,
    Open,
)
from ..wire.outbox import Outbox
from .attempt import Attempt, KeptByAll

logger = logging.getLogger(__name__)

# `sys.exit` in a stage, or in a library under it, would end its thread without a word.
STAGE_ERRORS = (Exception, SystemExit)

TOTALS = ("requests", "steps", "stepped", "busy_s", "prepare_s")
"""`stepped` adds up the requests that were running at each step."""

Job = Callable[[], Callable[[], None]]
"""Runs on any thread, and returns what is left to do on the loop's."""


class StageLoop:
    def __init__(
        self,
        name: str,
        stage: Stage,
        send: Callable[[Address, list[Message]], None],
        run_beside: Callable[[Job, bool], None],
        recorder: Recorder,
        before_step: Callable[[], None] = lambda: None,
        async_chunk: bool = True,
        is_replaceable: bool = True,
    ) -> None:
        """`run_beside` is also told whether the job is a heavy one."""
        self._is_replaceable = is_replaceable
        self._name, self._stage, self._run_beside = name, stage, run_beside
        self._recorder, self._async_chunk = recorder, async_chunk
        self._before_step = before_step
        self._outbox = Outbox(send, self._on_unsendable)
        self._runs: dict[int, Attempt] = {}
        self._kept = KeptByAll()
        self._in_stage: dict[str, Attempt] = {}
        self._with_input: dict[int, Attempt] = {}
        self._in_prepare: set[Attempt] = set()
        self._num_preparing = 0
        self.load = {"running": 0, "waiting": 0}
        self.totals: dict[str, float] = dict.fromkeys(TOTALS, 0)
        self.fatal_error: str | None = None

    def turn(self) -> bool:
        """Run a step, if there is one to run. Returns whether there is more to do."""
        try:
            self._feed()
            if self._stage.has_work():
                self._count(self._stage.num_waiting())
                self._outbox.flush()
                self._step()
                self._feed()
            self._count(self._stage.num_waiting())
            self._outbox.flush()
            return self._stage.has_work()
        except STAGE_ERRORS as error:
            self._crash(error)
            return False

    def _count(self, queued: int) -> None:
        self.load = {
            "running": len(self._in_stage) - queued,
            "waiting": self._num_preparing + queued,
        }

    def _step(self) -> None:
        self._before_step()
        self._stage.context.share_cores()
        began = time.time()
        chunks = self._stage.step()
        ended, recorder = time.time(), self._recorder
        self.totals["steps"] += 1
        self.totals["stepped"] += self.load["running"]
        self.totals["busy_s"] += ended - began
        if recorder.is_on:
            served = {chunk.request_id: "step" for chunk in chunks} | recorder.take_notes()
            recorder.span(None, f"step of {len(served)}", began, ended)
            for name, activity in served.items():
                if run := self._in_stage.get(name):
                    self._end_wait(run, began)
                    recorder.span(run.request_id, activity, began, ended)
        for chunk in chunks:
            if run := self._in_stage.get(chunk.request_id):
                self._guarded(run, self._emit, run, chunk)

    def _end_wait(self, run: Attempt, now: float) -> None:
        if run.waiting_since is not None:
            self._recorder.span(run.request_id, "queued", run.waiting_since, now)
            run.waiting_since = None

    def _emit(self, run: Attempt, chunk: Chunk) -> None:
        if chunk.audio is not None and np.ndim(chunk.audio) != 1:
            raise ValueError(f"audio must be 1-D, not of shape {tuple(np.shape(chunk.audio))}")
        run.waiting_since = None
        run.emit(chunk, _peak_memory_mb() if chunk.last else 0)
        if chunk.last:
            del self._in_stage[run.name]
            self.totals["requests"] += 1
        self._update_hold(run)

    def _update_hold(self, run: Attempt) -> None:
        if run.name in self._in_stage and run.is_held != run.is_ahead:
            run.is_held = not run.is_held
            self._stage.hold(run.name, run.is_held)

    def _feed(self) -> None:
        for run in list(self._with_input.values()):
            self._guarded(run, self._feed_run, run)
            if not run.input:
                self._with_input.pop(run.id, None)

    def _feed_run(self, run: Attempt) -> None:
        while run.input and run.is_finished:  # It ended early, and must not hold up its producer.
            run.take()
        while run.input and run.is_added and not (run.is_held or self._stage.is_full(run.name)):
            self._stage.receive(run.take())

    def handle(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, Keep):
                for run_id in self._runs.keys() - message.runs:
                    if run_id <= message.newest:
                        self._drop(self._runs[run_id])
            elif isinstance(message, Open):
                if message.run not in self._runs:
                    self._open(message)
            elif isinstance(message, Numbered | Ack | Check | Abort):
                if run := self._runs.get(message.run):
                    self._guarded(run, self._handle_for, run, message)
                elif isinstance(message, Check):
                    self._outbox.put(CALLER, Lost(message.run))

    def _handle_for(self, run: Attempt, message: Numbered | Ack | Check | Abort) -> None:
        if isinstance(message, Numbered):
            self._receive(run, message)
        elif isinstance(message, Ack):
            run.on_ack(message)
        elif isinstance(message, Abort):
            self._drop(run)
        elif _lacks_input(run, message) or not (message.route and run.follow(message.route)):
            self._lose(run)
        else:
            run.report()
        self._update_hold(run)

    def _receive(self, run: Attempt, message: Numbered) -> None:
        if message.number > run.received:
            self._lose(run)
        elif message.number == run.received:  # Else it is a repeat.
            run.queue(message)
            self._with_input[run.id] = run
            if self._recorder.is_on:
                self._recorder.transfer(run.request_id, message.number, message.made_at)

    def _open(self, opening: Open) -> None:
        self._runs[opening.run] = run = Attempt(
            opening, self._outbox, self._async_chunk, self._kept
        )
        self._num_preparing += 1
        request = run.request(opening, lambda: run.id not in self._runs)
        is_heavy = bool(opening.prompt.media if opening.prompt else opening.voice)
        self._run_beside(partial(self._prepare, run, request), is_heavy)

    def _prepare(self, run: Attempt, request: Request) -> Callable[[], None]:
        if request.is_dropped():
            return lambda: None
        began = time.time()
        self._in_prepare.add(run)
        try:
            self._stage.context.share_cores()
            prepared = self._stage.prepare(request)
        except STAGE_ERRORS as error:
            return partial(self._fail, run, error)
        finally:
            self._in_prepare.remove(run)
        return partial(self._guarded, run, self._add, run, request, prepared, began, time.time())

    def seconds_prepared_in_vain(self) -> float:
        """How long some `prepare` has gone on since its run was dropped. Any thread may ask."""
        now = time.monotonic()
        return max((now - run.dropped_at for run in self._in_prepare.copy()), default=0)

    def _add(
        self, run: Attempt, request: Request, prepared: Any, began: float, ended: float
    ) -> None:
        self.totals["prepare_s"] += ended - began
        if run.id not in self._runs:
            return
        self._end_wait(run, began)
        has_media = request.prompt and request.prompt.media
        self._recorder.span(run.request_id, "encode" if has_media else "prepare", began, ended)
        self._num_preparing -= 1
        self._in_stage[run.name] = run
        run.is_added, run.waiting_since = True, ended
        self._stage.add(request, prepared)

    def _guarded(self, run: Attempt, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except STAGE_ERRORS as error:
            self._fail(run, error)

    def _drop(self, run: Attempt) -> None:
        if self._runs.pop(run.id, None) is None:
            return
        run.dropped_at = time.monotonic()
        run.forget_kept()
        self._with_input.pop(run.id, None)
        self._num_preparing -= not run.is_added
        run.abort_consumers()  # The caller tells them too, but its word can overtake our `Open`.
        if self._in_stage.pop(run.name, None):
            try:
                self._stage.drop(run.name)
            except STAGE_ERRORS:
                logger.exception("Stage '%s' could not drop a request", self._name)

    def _lose(self, run: Attempt) -> None:
        self._outbox.put(CALLER, Lost(run.id))
        self._drop(run)

    def _fail(self, run: Attempt, error: BaseException) -> None:
        if run.id not in self._runs:
            return
        is_bad_input = isinstance(error, InputError)
        message = str(error) if is_bad_input else self._logged(error)
        if self.fatal_error is None:  # Else the request is replayed, in the next process.
            self._outbox.put(CALLER, Failure(run.id, message, is_bad_input))
        self._drop(run)

    def _crash(self, error: BaseException) -> None:
        """No one run is known to be at fault, and the stage's state for any may be half updated."""
        message, runs = self._logged(error), list(self._in_stage.values())
        if runs and self.fatal_error is None:
            self._outbox.put(CALLER, Crash([r.id for r in runs], message, is_out_of_memory(error)))
        for run in runs:
            self._drop(run)
        self._count(queued=0)
        self._outbox.flush()

    def _logged(self, error: BaseException) -> str:
        logger.error("Stage '%s' failed", self._name, exc_info=error)
        cause = f"{type(error).__name__}: {error}"
        # Such as a failed assertion in a kernel, after which the process cannot use the card.
        is_fatal = str(error).startswith("CUDA error") and "out of memory" not in str(error)
        if is_fatal and self._is_replaceable:
            self.fatal_error = cause
        return f"stage '{self._name}' failed: {cause}"

    def _on_unsendable(self, message: Open | Numbered, error: Exception) -> None:
        for run in list(self._runs.values()):
            if run.id == message.run or run.feeds(message.run):
                self._fail(run, error)


def _lacks_input(run: Attempt, check: Check) -> bool:
    if run.hop.input is None or run.is_finished:
        return False
    return not run.has_all_input if check.num_sent is None else check.num_sent > run.received


def _peak_memory_mb() -> float:
    try:
        import resource  # psutil knows the peak only on Windows, which lacks this module.
    except ImportError:
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
