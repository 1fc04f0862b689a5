"""uvicorn's WebSocket, with the bounds that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

PING_INTERVAL_S, PING_TIMEOUT_S = 20, 40
_LINGER_S = 2
_MOST_FRAGMENTS = 20_000
_PINGS_A_SECOND, _MOST_PINGS_AHEAD = 10, 100


class WebSocket(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._heard_at = self._pings_due = 0.0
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
        """The limit on a message's size does not count its fragments."""
        if len(self.frames) < _MOST_FRAGMENTS:
            super().handle_cont(event)
        else:
            self.transport.abort()

    def handle_ping(self) -> None:
        if self._allows_ping():
            super().handle_ping()

    def handle_pong(self, event: Frame) -> None:
        if self._allows_ping():
            super().handle_pong(event)

    def _allows_ping(self) -> bool:
        """They never reach the app, which paces all else."""
        now = self.loop.time()
        self._pings_due = max(self._pings_due, now) + 1 / _PINGS_A_SECOND
        if (self._pings_due - now) * _PINGS_A_SECOND > _MOST_PINGS_AHEAD:
            self.transport.abort()
        return not self.transport.is_closing()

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
