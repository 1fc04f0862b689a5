"""Drives one stage on its own thread, and routes what it makes."""

import logging
import queue
import resource
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError
from ..stage import Chunk, Request, Stage
from .cores import CoreBoard
from .lane import Lane
from .messages import CALLER, Abort, Address, Failure, Hop, Message, Numbered, Open

logger = logging.getLogger(__name__)

_PREPARE_THREADS, _MEDIA_THREADS = 2, 4
# `sys.exit` in a stage, or in a library under it, would end its thread without a word.
_STAGE_ERRORS = (Exception, SystemExit)


@dataclass
class _Live:
    """A request between its `Open` and its last chunk."""

    hop: Hop
    consumers: list[Address]
    early: list[Chunk] | None = field(default_factory=list)
    """Input that came while the request was being prepared. None once the stage has it."""
    received: int = 0
    sent: int = 0
    tokens_out: int = 0
    held: list[Message] = field(default_factory=list)
    usage: dict[int, dict[str, float]] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)


class StageRunner:
    """All state belongs to the step thread; other threads reach it through the inbox."""

    def __init__(
        self,
        stage_id: int,
        name: str,
        board: CoreBoard,
        send: Callable[[Address, list[Message]], None],
        async_chunk: bool,
    ) -> None:
        self._stage_id, self._name = stage_id, name
        self._board, self._send, self._async_chunk = board, send, async_chunk
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: defaultdict[Address, list[Message]] = defaultdict(list)
        self._live: dict[str, _Live] = {}
        # Two lanes, so that a text prompt never queues behind someone's video or voice.
        self._media_lane = Lane(f"{name}-media", _MEDIA_THREADS)
        self._light_lane = Lane(f"{name}-prepare", _PREPARE_THREADS)
        self._stopping = False
        self.counts = {"running": 0, "waiting": 0}

    def start(self, build: Callable[[], Stage]) -> Future[None]:
        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(build, loaded), name=self._name, daemon=True
        )
        self._thread.start()
        return loaded

    def deliver(self, messages: list[Message]) -> None:
        self._inbox.put(partial(self._handle, messages))

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        """Run a function on the step thread, between two steps."""
        result: Future[Any] = Future()
        self._inbox.put(partial(_fulfil, result, function))
        return result

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _run(self, build: Callable[[], Stage], loaded: Future[None]) -> None:
        self._board.set_busy(True)
        _fulfil(loaded, lambda: setattr(self, "_stage", build()))
        self._stage: Stage
        busy = False
        while not self._stopping and not loaded.exception():
            self._board.set_busy(busy)
            try:
                busy = self._turn(wait=not busy)
            except _STAGE_ERRORS as error:  # No one request is to blame, and the stage lives on.
                logger.exception("Stage '%s' failed in a step", self._name)
                for request_id in [key for key, live in self._live.items() if live.early is None]:
                    self._fail(request_id, error, logged=True)
                self._count(queued=0)
                self._flush()
                busy = False
        self._board.set_busy(False)
        self._live.clear()
        vars(self).pop("_stage", None)  # Frees the weights, even if the caller keeps the engine.

    def _turn(self, wait: bool) -> bool:
        """Take what has arrived and run a step. Returns whether there is more to do."""
        for _ in range(max(wait, self._inbox.qsize())):
            self._inbox.get()()
        if self._stage.has_work():
            self._count(self._stage.num_waiting())
            self._flush()
            self._step()
        self._count(self._stage.num_waiting())
        self._flush()
        return self._stage.has_work()

    def _count(self, queued: int) -> None:
        waiting = queued + sum(live.early is not None for live in self._live.values())
        self.counts = {"running": len(self._live) - waiting, "waiting": waiting}

    def _step(self) -> None:
        self._board.set_busy(True)
        self._stage.context.share_cores()
        for chunk in self._stage.step():
            self._emit(chunk)

    def _handle(self, messages: list[Message]) -> None:
        for message in messages:
            try:
                if isinstance(message, Open):
                    self._open(message)
                elif isinstance(message, Numbered):
                    self._receive(message)
                else:
                    self._abort(message.request_id)
            except _STAGE_ERRORS as error:
                self._fail(message.request_id, error)

    def _open(self, opening: Open) -> None:
        hop = next(hop for hop in opening.route if hop.stage_id == self._stage_id)
        consumers = [other.address for other in opening.route if other.input == self._stage_id]
        self._live[opening.request_id] = _Live(hop, consumers)
        for consumer in consumers:
            self._outbox[consumer].append(replace(opening, prompt=None))
        prompt = opening.prompt
        request = Request(
            opening.request_id,
            hop.sampling,
            prompt,
            opening.voice,
            bool(consumers),
            partial(self._is_dropped, opening.request_id),
        )
        is_heavy = prompt.media if prompt else opening.voice
        lane = self._media_lane if is_heavy else self._light_lane
        lane.submit(partial(self._prepare, request))

    def _is_dropped(self, request_id: str) -> bool:
        return request_id not in self._live

    def _prepare(self, request: Request) -> None:
        """Runs on a lane's thread."""
        if request.is_dropped():
            return
        self._board.set_busy(True)
        try:
            self._stage.context.share_cores()
            outcome = partial(self._add, request, self._stage.prepare(request))
        except _STAGE_ERRORS as error:
            outcome = partial(self._fail, request.request_id, error)
        self._board.set_busy(False)
        self._inbox.put(outcome)

    def _add(self, request: Request, prepared: Any) -> None:
        if (live := self._live.get(request.request_id)) is None:
            return
        early, live.early = live.early or [], None
        try:
            self._stage.add(request, prepared)
            for chunk in early:
                self._stage.receive(chunk)
        except _STAGE_ERRORS as error:
            self._fail(request.request_id, error)

    def _receive(self, message: Numbered) -> None:
        if (live := self._live.get(message.request_id)) is None:
            return
        if message.number != live.received:
            raise RuntimeError(f"chunk {message.number} came in place of chunk {live.received}")
        if not live.received:
            live.started = time.perf_counter()
        live.received += 1
        live.usage |= message.usage
        if live.early is None:
            self._stage.receive(message.chunk)
        else:
            live.early.append(message.chunk)

    def _emit(self, chunk: Chunk) -> None:
        if (live := self._live.get(chunk.request_id)) is None:
            return
        if chunk.audio is not None and np.ndim(chunk.audio) != 1:
            shape = tuple(np.shape(chunk.audio))
            self._fail(chunk.request_id, ValueError(f"audio must be 1-D, not of shape {shape}"))
            return
        live.tokens_out += len(chunk.token_ids)
        message = Numbered(live.sent, chunk, self._stage_id)
        live.sent += 1
        if chunk.last:
            del self._live[chunk.request_id]
            usage = {
                "gen_ms": 1000 * (time.perf_counter() - live.started),
                "num_tokens_out": live.tokens_out,
                "peak_memory_mb": _peak_memory_mb(),
            }
            message = replace(message, usage=live.usage | {self._stage_id: usage})
        if live.hop.to_caller:
            self._outbox[CALLER].append(replace(message, chunk=replace(chunk, tensors={})))
        live.held.append(message)
        if self._async_chunk or chunk.last:
            for consumer in live.consumers:
                self._outbox[consumer] += live.held
            live.held = []

    def _abort(self, request_id: str) -> None:
        if (live := self._live.pop(request_id, None)) is None:
            return
        # The caller tells every stage too, but its word can overtake our `Open`.
        for consumer in live.consumers:
            self._outbox[consumer].append(Abort(request_id))
        if live.early is None:
            try:
                self._stage.drop(request_id)
            except _STAGE_ERRORS:
                logger.exception("Stage '%s' could not drop a request", self._name)

    def _fail(self, request_id: str, error: BaseException, logged: bool = False) -> None:
        if isinstance(error, InputError):
            failure = Failure(request_id, str(error), bad_input=True)
        else:
            if not logged:
                logger.error("Stage '%s' failed on a request", self._name, exc_info=error)
            message = f"stage '{self._name}' failed: {type(error).__name__}: {error}"
            failure = Failure(request_id, message, bad_input=False)
        self._outbox[CALLER].append(failure)
        self._abort(request_id)

    def _flush(self) -> None:
        """Send one message to each destination: the stages first, as speech waits on them."""
        while self._outbox:
            address = max(self._outbox)
            self._send_or_fail(address, self._outbox.pop(address))

    def _send_or_fail(self, address: Address, messages: list[Message]) -> None:
        try:
            self._send(address, messages)
        except Exception as error:
            request_ids = dict.fromkeys(message.request_id for message in messages)
            if len(request_ids) > 1:  # Find the request at fault, and spare the others.
                for request_id in request_ids:
                    self._send_or_fail(address, [m for m in messages if m.request_id == request_id])
            elif any(isinstance(message, Numbered | Open) for message in messages):
                self._fail(messages[0].request_id, error)


def _fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except _STAGE_ERRORS as error:
        future.set_exception(error)


def _peak_memory_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
