"""One call's socket, from its first event to its close, and the bounds on both directions."""

import asyncio
import time
from contextlib import suppress

from starlette.types import Receive, Send

from ...api.call import AsyncCall
from ...calls.settings import CallSettings
from ..errors import ApiError, as_api_error
from ..service import Service
from ..transport.encoding import to_json
from .commands import Commands
from .items import new_id
from .lines import shutting_down
from .response import Event
from .server_events import ServerEvents, error_event
from .session import Session

_MOST_BACKLOG_BYTES, _ORDER_BYTES = 4_000_000, 10_000
_BACKLOG_POLL_S = 0.01
# The least time that each message counts as. A client that is further ahead is read more slowly.
_SOUND_S, _COMMAND_S, _BYTE_S, _MOST_AHEAD_S = 0.001, 0.01, 1 / 20_000_000, 2
_STALLED_S, _LAST_WORDS_S = 60, 1
_CLOSE_CODES = {408: 1000, 429: 1013, 500: 1011, 503: 1012}
_POLICY_VIOLATION, _MOST_REASON_BYTES = 1008, 123


async def send_event(send: Send, event: Event) -> None:
    text = to_json({"type": event["type"], "event_id": new_id("event")} | event).decode()
    await send({"type": "websocket.send", "text": text})


async def close_with(send: Send, error: ApiError) -> None:
    reason = str(error).encode()[:_MOST_REASON_BYTES].decode(errors="ignore")
    code = _CLOSE_CODES.get(error.status, _POLICY_VIOLATION)
    with suppress(OSError):  # The client has left, or reads no more.
        async with asyncio.timeout(_LAST_WORDS_S):
            await send_event(send, error_event(error))
            await send({"type": "websocket.close", "code": code, "reason": reason})


class Connection:
    def __init__(
        self,
        service: Service,
        call: AsyncCall,
        session: Session,
        settings: CallSettings,
        request_id: str,
    ) -> None:
        self._service, self._call, self._request_id = service, call, request_id
        expires_at = int(time.time() + service.settings.call_timeout)
        self._events = events = ServerEvents(session, request_id, expires_at, service.metrics)
        self._commands = Commands(
            service, call, session, settings, request_id, lambda: events.voice_heard
        )
        self._unanswered: dict[object, int] = {}
        """The bytes of each order."""
        self._is_draining = False

    async def run(self, receive: Receive, send: Send) -> None:
        lines, seconds = self._service.lines, self._service.settings.call_timeout
        work = (self._read(receive), self._write(send), self._drain(), lines.stopped.wait())
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        error = next(filter(None, (task.exception() for task in done)), None)
        if not done:
            problem = f"a call may last {seconds:g} s (--call-timeout)"
            await close_with(send, ApiError(problem, status=408, code="session_expired"))
        elif error is None and lines.draining.is_set():
            await close_with(send, shutting_down())
        elif isinstance(error, Exception) and not isinstance(error, OSError):  # Else it has gone.
            await close_with(send, as_api_error(error, self._request_id))

    async def _drain(self) -> None:
        await self._service.lines.draining.wait()
        self._is_draining = True
        await self._call.end_input()
        await asyncio.Future()  # The call's last event ends the connection.

    async def _read(self, receive: Receive) -> None:
        clock, due = asyncio.get_running_loop().time, 0.0
        while (message := await self._next(receive))["type"] == "websocket.receive":
            text, order = message.get("text"), None
            size = len(text or message.get("bytes") or "")
            if not self._is_draining and (order := await self._commands.take(text)):
                self._unanswered[order] = _ORDER_BYTES + order.size
            del message, text
            due = max(due, clock()) + (_COMMAND_S if order else _SOUND_S) + size * _BYTE_S
            await asyncio.sleep(max(0, due - clock() - _MOST_AHEAD_S))
            while self._call.backlog_bytes + sum(self._unanswered.values()) > _MOST_BACKLOG_BYTES:
                await asyncio.sleep(_BACKLOG_POLL_S)

    async def _next(self, receive: Receive) -> dict:
        try:
            async with asyncio.timeout(seconds := self._service.settings.call_idle_timeout):
                return dict(await receive())
        except TimeoutError:
            problem = f"the client sent no event for {seconds:g} s (--call-idle-timeout)"
            raise ApiError(problem, status=408, code="session_idle") from None

    async def _write(self, send: Send) -> None:
        """While it waits for the client, the call parks its reply and takes no more input."""
        await send_event(send, self._events.about_session("created"))
        async for event in self._call:
            for each in await self._events.of(event):
                async with asyncio.timeout(_STALLED_S):
                    await send_event(send, each)
            self._unanswered.pop(event.tag, None)
            await asyncio.sleep(0)  # Other calls share the loop.
