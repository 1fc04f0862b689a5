"""One request that reaches the engine, from its admission to its last byte."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from ..errors import ApiError, as_api_error
from ..service import Service
from ..transport.budget import Share
from ..transport.encoding import EVENT_STREAM
from ..transport.exchange import CLIENT_LEFT, Exchange, read_body


class Endpoint:
    """Runs a handler, and cancels it when its client leaves or the server stops."""

    def __init__(
        self, service: Service, handler: Callable[[Service, Exchange], Awaitable[None]]
    ) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = Exchange(scope, send, Share(self._service.budget)), 200
        if error := await self._outcome(exchange, receive):
            status = error.status
            # Audio has no place for an error. Left unfinished, it is noticed by the client.
            if exchange.media_type is None:
                await error.response()(scope, receive, send)
            elif exchange.media_type == EVENT_STREAM and not exchange.ended:
                await exchange.end(exchange.error_events(error))
        self._service.metrics.count_response(scope["path"], status)

    async def _outcome(self, exchange: Exchange, receive: Receive) -> ApiError | None:
        try:
            # A task of its own, so that cancelling it leaves this one to say why.
            await self._service.admit(exchange, lambda: self._run(exchange, receive))
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            _free_frames(error)
            if self._service.stopped:
                return ApiError("the server is shutting down", status=503, code="shutting_down")
            return None if exchange.ended else ApiError("the client left", status=CLIENT_LEFT)
        except Exception as error:
            told = as_api_error(error, exchange.id)
            _free_frames(error)
            return told
        finally:
            exchange.body = b""
            exchange.share.release()
        return None

    async def _run(self, exchange: Exchange, receive: Receive) -> None:
        exchange.body = await read_body(exchange.headers, receive, exchange.share)
        own = asyncio.current_task()

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if own and not exchange.ended:
                own.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await self._handler(self._service, exchange)
        finally:
            watcher.cancel()


def _free_frames(error: BaseException) -> None:
    """They hold the upload, in a cycle that might not be collected for a long time."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = error.__cause__ = None
