"""uvicorn's WebSocket, with the bounds that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

PING_INTERVAL_S, PING_TIMEOUT_S = 20, 40
_LINGER_S = 2
# Pings, pongs and short fragments never reach the app, which paces all else.
_SCRAPS_A_SECOND, _MOST_SCRAPS_AHEAD, _SHORT_BYTES = 20, 1000, 512


class WebSocket(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._heard_at = self._scraps_due = 0.0
        self._last_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        super().data_received(data)

    def keepalive_timeout(self) -> None:
        """The pong of a client that sends a recording waits behind all that we have yet to read."""
        if self.read_paused or self._heard_at > self.ping_sent_at:
            self.stop_keepalive()
            self.schedule_ping()
        else:
            super().keepalive_timeout()
            self.transport.abort()

    def handle_cont(self, event: Frame) -> None:
        if event.fin or len(event.data) > _SHORT_BYTES or self._allows_scrap():
            super().handle_cont(event)

    def handle_ping(self) -> None:
        if self._allows_scrap():
            super().handle_ping()

    def handle_pong(self, event: Frame) -> None:
        if self._allows_scrap():
            super().handle_pong(event)

    def _allows_scrap(self) -> bool:
        now = self.loop.time()
        self._scraps_due = max(self._scraps_due, now) + 1 / _SCRAPS_A_SECOND
        if (self._scraps_due - now) * _SCRAPS_A_SECOND > _MOST_SCRAPS_AHEAD:
            self.transport.abort()
        return not self.transport.is_closing()

    async def send(self, message: Any) -> None:
        """After a close for a bad frame, uvicorn would take this for a fault of the app's."""
        await self.writable.wait()
        if self.close_sent:
            raise ClientDisconnected
        await super().send(message)

    def shutdown(self) -> None:
        """A call closes its own socket, after the reply that it owes."""

    async def run_asgi(self) -> None:
        """A plain close would wait for a client that reads no more."""
        await super().run_asgi()
        if not self.disconnected:
            self._last_timer = self.loop.call_later(_LINGER_S, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._last_timer:
            self._last_timer.cancel()
