"""Runs one call's machine on a thread of its own, and is its link to the stages and the clock."""

import itertools
import logging
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..coordinator import Ticket
from ..errors import EngineDeadError, EngineGenerateError, InputError
from ..media import Audio
from ..request.outputs import OmniRequestOutput
from ..threads import in_background
from .events import CallEvent
from .listening.ears import Ears
from .listening.turn_taking import Frame
from .machine import CallMachine
from .outlet import Outlet
from .ports import Listener
from .settings import CallSettings
from .switchboard import Check, Switchboard

logger = logging.getLogger(__name__)

Command = Callable[[CallMachine], None]
_COMMAND_BYTES = 1000


class _Sound(NamedTuple):
    audio: Audio
    arrived: float


class _Order(NamedTuple):
    command: Command
    tag: Any


class CallDriver:
    """`send`, `post` and `close` may be called from any thread, and never wait for the call's."""

    def __init__(self, board: Switchboard, check: Check, settings: CallSettings, name: str) -> None:
        self._board, self._check, self._coordinator = board, check, board.coordinator
        self.name, self._numbers = name, itertools.count()
        self._news: queue.SimpleQueue[_Sound | _Order | Callable[[], None]] = queue.SimpleQueue()
        """All that reaches the thread, so that no input overtakes a command to be done at once."""
        self._input: deque[_Sound | _Order] = deque()
        self._frames: deque[Frame] = deque()
        self._listeners: dict[Hashable, Listener] = {}
        self._unread: list[tuple[Ticket, OmniRequestOutput]] = []
        self._tag: Any = None
        self._counting, self.backlog_bytes = threading.Lock(), 0
        self.is_closed = False
        self.outlet = Outlet(partial(self._news.put, _nothing))
        self._machine = CallMachine(self, settings, board.room)
        self._thread = threading.Thread(target=self._run, name="call", daemon=True)
        board.drivers.add(self)
        self._thread.start()

    def send(self, audio: Audio) -> None:
        """A second at a time, so that a long recording keeps no reply waiting."""
        now, rate = self.now(), audio.sample_rate
        for start in range(0, len(audio.samples), rate):
            self._queue(_Sound(Audio(audio.samples[start : start + rate], rate), now))

    def post(self, command: Command, tag: Any = None, at_once: bool = False) -> None:
        """After the input before it, unless it is to be done `at_once`."""
        if not at_once:
            self._queue(_Order(command, tag))
        elif not self.is_closed:
            self._news.put(partial(self._obey, _Order(command, tag)))

    def _queue(self, entry: _Sound | _Order) -> None:
        if not self.is_closed:
            self._count(_size(entry))
            self._news.put(entry)

    def _count(self, change: int) -> None:
        with self._counting:
            self.backlog_bytes += change

    def close(self, is_engine_closed: bool = False) -> None:
        if is_engine_closed:
            self._news.put(partial(self._fail, EngineDeadError("the engine was closed")))
        else:
            self.is_closed = True
            self._news.put(_nothing)

    def join(self) -> None:
        self._thread.join()

    def _fail(self, error: Exception) -> None:
        self.emit(CallEvent("error", text=str(error), error=error))
        self.is_closed = True

    def _run(self) -> None:
        try:
            self._ears = Ears(self._board.detector)
            self._load_turn_model()
            self._machine.advance()
            has_more = False
            while not (self.is_closed or self._machine.is_over):
                self._take_news(waits=not has_more)
                has_more = not self.is_closed and self._take_input()
        except Exception as error:
            logger.exception("Call %s failed", self.name)
            self._fail(EngineGenerateError(repr(error)).summarised("the call failed"))
        finally:
            self.is_closed = True
            self._coordinator.abort([each for each in self._listeners if isinstance(each, Ticket)])
            self._board.drivers.discard(self)
            self.outlet.end()
            # They refer back to this object, so their memory would wait for a collection.
            for held in (self._listeners, self._input, self._frames, self._unread):
                held.clear()
            while not self._news.empty():
                self._news.get()
            del self._machine

    def _load_turn_model(self) -> None:
        rules = self._machine.settings.turn_detection
        if rules and rules.type == "semantic_vad" and not self._board.end_of_turn.was_tried:
            in_background(self._board.end_of_turn.load)

    def _take_news(self, waits: bool) -> None:
        news = [self._news.get()] if waits else []
        news += [self._news.get() for _ in range(self._news.qsize())]
        for each in news:
            if callable(each):
                each()
            else:
                self._input.append(each)
        if any(map(callable, news)) and not self.is_closed:
            self._machine.advance()
        while self._unread and not self.outlet.is_full:
            self._coordinator.on_read(*self._unread.pop())

    def _take_input(self) -> bool:
        """One piece or command. Returns whether more can be taken without any news."""
        if self.outlet.is_full or not (self._frames or self._input):
            return False
        if not self._frames:
            self._count(-_size(entry := self._input.popleft()))
            if isinstance(entry, _Order):
                self._obey(entry)
                self._machine.advance()
                return True
            self._frames += self._ears.take(*entry)
        has_changed = False
        while self._frames and self._machine.can_take(self._frames[0]):
            has_changed |= self._machine.take(self._frames.popleft())
        if has_changed:
            self._machine.advance()
        return has_changed or not self._frames

    def _obey(self, order: _Order) -> None:
        self._tag = order.tag
        try:
            order.command(self._machine)
        except InputError as error:
            self.emit(CallEvent("error", self._machine.turn, str(error), error=error))
        finally:
            self._tag = None
        self._load_turn_model()

    # The machine's ports.

    def start(
        self, prompt: Mapping[str, Any], settings: CallSettings, listener: Listener
    ) -> Hashable:
        def sink(ticket: Ticket, delta: OmniRequestOutput | None) -> None:
            self._news.put(partial(self._deliver, ticket, delta))

        ticket = Ticket(f"{self.name}-{next(self._numbers)}", 0, sink, conversation=self.name)
        self._listeners[ticket] = listener
        try:
            self._coordinator.submit(ticket, *self._check(prompt, settings))
        except InputError as error:
            ticket.error = error
            sink(ticket, None)
        return ticket

    def _deliver(self, ticket: Ticket, delta: OmniRequestOutput | None) -> None:
        if ticket not in self._listeners:
            return
        if delta is not None:
            self._unread.append((ticket, delta))
            self._listeners[ticket].on_delta(delta)
            return
        if ticket.error:
            ticket.error.args = (str(ticket.error).removeprefix("prompt 0: "),)
        self._listeners.pop(ticket).on_end(ticket.error)

    def abort(self, request: Hashable) -> None:
        if self._listeners.pop(request, None) and isinstance(request, Ticket):
            self._coordinator.abort([request])

    def judge(self, samples: np.ndarray, on_verdict: Callable[[bool | None], None]) -> None:
        verdict = in_background(self._board.end_of_turn.is_finished, samples)
        verdict.add_done_callback(lambda done: self._news.put(lambda: on_verdict(done.result())))

    def rest_of_sound(self) -> list[Frame]:
        return self._ears.flush(self.now())

    def emit(self, event: CallEvent) -> None:
        self.outlet.put(event if self._tag is None else replace(event, tag=self._tag))

    def note(self, name: str, began: float, ended: float) -> None:
        to_wall_clock = time.time() - self.now()
        span = (began + to_wall_clock, ended + to_wall_clock)
        self._coordinator.recorder.span(self.name, f"delay: {name}", *span)

    def now(self) -> float:
        return time.perf_counter()

    def new_id(self, prefix: str) -> str:
        return f"{prefix}_{uuid.uuid4().hex[:24]}"


def _nothing() -> None:
    """It only wakes the thread."""


def _size(entry: _Sound | _Order) -> int:
    return _COMMAND_BYTES + (entry.audio.samples.nbytes if isinstance(entry, _Sound) else 0)
