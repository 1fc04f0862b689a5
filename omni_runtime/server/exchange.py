"""One request that reaches the engine, from its admission to its last byte."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from .client_media import too_large
from .errors import ApiError, as_api_error
from .service import Service
from .settings import ServerSettings
from .wire import EVENT_STREAM, JSON, event

# An upload holds one of the server's places, so it may not crawl for ever.
_BODY_GRACE_S, _SLOWEST_BODY_BYTES_PER_S = 30, 10_000
_CLIENT_LEFT = 499


class Exchange:
    """The status goes out with the first bytes, so an error before them gets its own."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.headers, self._send = Headers(scope=scope), send
        self.body = b""
        self.media_type: str | None = None
        """Set once the answer has begun."""
        self.ended = False
        self.error_event: dict[str, str] = {}
        """What an error has besides, in a stream of events."""

    async def reply(
        self, content: bytes, media_type: str = JSON, finish_reason: str | None = None
    ) -> None:
        """`finish_reason` is for a body that has no place for it."""
        told = [(b"x-finish-reason", finish_reason.encode())] if finish_reason else []
        await self._start(media_type, (b"content-length", b"%d" % len(content)), *told)
        await self.end(content)

    async def write(self, content: bytes, media_type: str = EVENT_STREAM) -> None:
        """Waits while the client is behind. uvloop joins the writes of one turn of the loop."""
        if self.media_type is None:
            await self._start(media_type, (b"x-accel-buffering", b"no"))  # For nginx.
        await self._send({"type": "http.response.body", "body": content, "more_body": True})

    async def end(self, content: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": content})
        self.ended = True

    async def _start(self, media_type: str, *more: tuple[bytes, bytes]) -> None:
        headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-store"), *more]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.media_type = media_type


class Endpoint:
    """Runs a handler, and cancels it when its client leaves or the server stops."""

    def __init__(
        self, service: Service, handler: Callable[[Service, Exchange], Awaitable[None]]
    ) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = Exchange(scope, send), 200
        try:
            # A task of its own, so that cancelling it leaves this one to say why.
            await self._service.admit(lambda: self._run(exchange, receive))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            status = 200 if exchange.ended else _CLIENT_LEFT
            if self._service.stopped:
                stop = ApiError("the server is shutting down", status=503, code="shutting_down")
                status = await _report(stop, exchange, scope, receive, send)
        except Exception as error:
            status = await _report(as_api_error(error), exchange, scope, receive, send)
        self._service.metrics.count_response(scope["path"], status)

    async def _run(self, exchange: Exchange, receive: Receive) -> None:
        exchange.body = await read_body(exchange.headers, receive, self._service.settings)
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


async def _report(
    error: ApiError, exchange: Exchange, scope: Scope, receive: Receive, send: Send
) -> int:
    """Audio has no place for an error. Its response is left unfinished, which a client notices."""
    if exchange.media_type is None:
        await error.response()(scope, receive, send)
    elif exchange.media_type == EVENT_STREAM and not exchange.ended:
        await exchange.end(event(exchange.error_event | error.body()))
    return error.status


async def read_body(headers: Headers, receive: Receive, settings: ServerSettings) -> bytes:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("the server takes no compressed bodies", status=415)
    if int(headers.get("content-length", 0)) > settings.max_request_bytes:
        raise too_large(settings, "the body is")
    pieces, size, began = [], 0, asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(_BODY_GRACE_S) as limit:
            while (message := await receive())["type"] == "http.request":
                pieces.append(message.get("body", b""))
                if (size := size + len(pieces[-1])) > settings.max_request_bytes:
                    raise too_large(settings, "the body is")
                if not message.get("more_body"):
                    return b"".join(pieces)
                limit.reschedule(began + _BODY_GRACE_S + size / _SLOWEST_BODY_BYTES_PER_S)
    except TimeoutError:
        raise ApiError("the body took too long to arrive", status=408) from None
    raise ApiError("the client left", status=_CLIENT_LEFT)
