"""Reads a caller's iterator of text into its request, beside the delivery of the output."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

from ..coordinator import Coordinator, Ticket
from ..errors import InputError
from ..request.prompts import checked_text
from ..stage import Chunk

# So that the window, which counts chunks, also bounds the text that is under way.
_CHUNK_CHARACTERS = 1024
_END = Chunk("", finish_reason="stop")
_tasks = set[asyncio.Task[None]]()  # The loop holds them only weakly.


class Feeder:
    """For a ticket that was submitted. It reads no further once the request has ended.

    A generator is then closed, as `yield from` would. Another iterator, such as a file, is not.
    """

    def __init__(self, coordinator: Coordinator, ticket: Ticket) -> None:
        assert ticket.feed is not None
        self._coordinator, self._ticket, self._feed = coordinator, ticket, ticket.feed

    def start(self, source: Any, can_await: bool) -> None:
        if can_await and isinstance(source, AsyncIterable):
            task = asyncio.create_task(self._await_all(source))
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        else:
            run = contextvars.copy_context().run
            arguments = (self._read_all, source)
            threading.Thread(target=run, args=arguments, name="feeder", daemon=True).start()

    def _chunks(self, piece: Any) -> Iterator[Chunk]:
        try:
            text = checked_text(piece, "each piece of 'speak'")
        except InputError as error:
            self._coordinator.abort([self._ticket], error)
            return
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            yield Chunk("", text[start : start + _CHUNK_CHARACTERS])

    def _fail(self, error: BaseException) -> None:
        # Others, such as `SystemExit`, would end the wrong thread.
        if isinstance(error, Exception):
            self._feed.error = error
        self._coordinator.abort([self._ticket], InputError(f"its iterator ended with {error!r}"))

    def _read_all(self, source: Iterable[Any]) -> None:
        feed, changed, pieces = self._feed, threading.Event(), None
        feed.on_change = changed.set
        try:
            for piece in () if feed.is_closed else (pieces := iter(source)):
                for chunk in self._chunks(piece):
                    self._coordinator.feed(self._ticket, chunk)
                    while not (feed.has_room or feed.is_closed):
                        changed.wait()
                        changed.clear()
                if feed.is_closed:
                    break
            self._coordinator.feed(self._ticket, _END)
        except BaseException as error:
            self._fail(error)
        finally:
            if isinstance(pieces, Generator):
                pieces.close()

    async def _await_all(self, source: AsyncIterable[Any]) -> None:
        feed, changed, pieces = self._feed, asyncio.Event(), None
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        is_reading = True

        def look_again() -> None:
            changed.set()
            if feed.is_closed and is_reading and task:
                task.cancel()

        def on_change() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(look_again)

        feed.on_change = on_change
        if feed.is_closed:
            return
        try:
            async for piece in (pieces := aiter(source)):
                for chunk in self._chunks(piece):
                    self._coordinator.feed(self._ticket, chunk)
                    while not feed.has_room:
                        await changed.wait()
                        changed.clear()
                await asyncio.sleep(0)  # An iterator that never waits would keep the loop.
                if feed.is_closed:
                    break
            self._coordinator.feed(self._ticket, _END)
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
        finally:
            is_reading = False
            if isinstance(pieces, AsyncGenerator):
                await pieces.aclose()
