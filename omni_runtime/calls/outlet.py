"""A call's events, on their way from its thread to a reader on any thread or event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..request.media_keys import bytes_in
from .events import CallEvent

_MOST_UNREAD_BYTES, _EVENT_BYTES = 8_000_000, 1000


class Outlet:
    """`on_room` is called when it stops being full."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self._on_room, self._changed = on_room, threading.Condition()
        self._events: deque[CallEvent] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._unread_bytes, self._is_ended = 0, False

    @property
    def is_full(self) -> bool:
        return self._unread_bytes > _MOST_UNREAD_BYTES

    def put(self, event: CallEvent) -> None:
        with self._changed:
            self._events.append(event)
            self._unread_bytes += _size(event)
            self._wake()

    def end(self) -> None:
        with self._changed:
            self._is_ended = True
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._waiters:
            waiter = self._waiters.pop()
            with suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)

    def get(self) -> CallEvent | None:
        """None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._is_ended)
            return self._pop()

    async def get_async(self) -> CallEvent | None:
        while True:
            with self._changed:
                if self._events or self._is_ended:
                    return self._pop()
                self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def _pop(self) -> CallEvent | None:
        if not self._events:
            return None
        event, was_full = self._events.popleft(), self.is_full
        self._unread_bytes -= _size(event)
        if was_full and not self.is_full:
            self._on_room()
        return event


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _size(event: CallEvent) -> int:
    items = [*event.items, *filter(None, [event.item])]
    media = sum(bytes_in(part.media) for item in items for part in item.parts)
    return _EVENT_BYTES + media + (0 if event.audio is None else event.audio.nbytes)
