"""Each response's `x-request-id`, by which the log has what the client is not told."""

import logging
import sys
import time
import uuid
from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_MAX_PATH_LENGTH = 200
_current: ContextVar[str | None] = ContextVar("request_id", default=None)


class RequestIds:
    def __init__(self, app: ASGIApp, has_access_log: bool) -> None:
        self.app, self._has_access_log = app, has_access_log
        logging.getLogger("uvicorn.error").addFilter(_name_the_request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Never a client's own, which could stand for another's request in the log.
        scope["request_id"] = request_id = uuid.uuid4().hex
        _current.set(request_id)  # It stays set, as uvicorn logs once this has returned.
        status, began = "-", time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] in _STARTS:
                status = message.get("status", 101)
                MutableHeaders(scope=message).append("x-request-id", request_id)
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if self._has_access_log:
                print(_access_line(scope, status, time.perf_counter() - began), file=sys.stderr)


def _access_line(scope: Scope, status: object, seconds: float) -> str:
    """Without the query, which may hold a key. The path is quoted, so that it stays on its line."""
    address = scope["client"][0] if scope.get("client") else "-"
    asked = f"{scope.get('method', 'GET')} {quote(scope['path'][:_MAX_PATH_LENGTH])}"
    when = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    return f"{when} {scope['request_id']} {address} {asked} {status} {seconds:.3f}s"


def _name_the_request(record: logging.LogRecord) -> bool:
    if request_id := _current.get():
        record.msg = f"Request {request_id}: {record.msg}"
    return True
