"""One request's bytes, in and out."""

import asyncio
import io
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ..errors import ApiError
from .budget import FREE_BYTES, Share
from .encoding import EVENT_STREAM, JSON, event
from .spool import Spool

CLIENT_LEFT = 499

# An upload holds one of the server's places, so it may not crawl for ever.
_GRACE_S, _SLOWEST_BYTES_PER_S = 30, 10_000


class Exchange:
    """The status goes out with the first bytes, so an error before them gets its own."""

    def __init__(self, scope: Scope, send: Send, share: Share) -> None:
        self.headers, self._send, self.share = Headers(scope=scope), send, share
        self.id: str = scope["request_id"]
        self.caller: str = scope["caller"]
        self.body = b""
        self.media_type: str | None = None
        """Set once the answer has begun."""
        self.ended = False
        self.error_events: Callable[[ApiError], bytes] = lambda error: event(error.body())
        """How a stream of events tells of an error."""
        self.unheeded: list[str] = []
        """The request's hints that have no effect, by our own names for them."""

    @property
    def is_uploading(self) -> bool:
        """Whether it is large, or may be, and has yet to arrive in full."""
        announced = int(self.headers.get("content-length", 0))
        is_large = max(announced, self.share.size) > FREE_BYTES
        return (is_large or "transfer-encoding" in self.headers) and not self.share.is_complete

    def take_body(self) -> bytes:
        """Only once, so that it is freed as soon as it is parsed."""
        body, self.body = self.body, b""
        return body

    async def reply(
        self, pieces: Iterable[bytes], media_type: str = JSON, headers: Mapping[str, str] = {}
    ) -> None:
        with closing(Spool()) as whole:
            for piece in pieces:
                whole.append(piece)
                await asyncio.sleep(0)  # Live streams share the loop.
            await self._start(media_type, {"content-length": str(len(whole)), **headers})
            piece = whole.take()
            while whole:
                await self.write(piece)
                await asyncio.sleep(0)
                piece = whole.take()
        await self.end(piece)

    async def write(self, content: bytes, media_type: str = EVENT_STREAM) -> None:
        """Waits while the client is behind. The engine then parks the request."""
        if self.media_type is None:
            await self._start(media_type, {"x-accel-buffering": "no"})  # For nginx.
        await self._send({"type": "http.response.body", "body": content, "more_body": True})

    async def end(self, content: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": content})
        self.ended = True

    async def _start(self, media_type: str, more: Mapping[str, str]) -> None:
        if self.unheeded:
            more = {**more, "x-ignored-fields": ", ".join(self.unheeded)}
        headers = Headers({"content-type": media_type, "cache-control": "no-store", **more})
        await self._send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        self.media_type = media_type


async def read_body(headers: Headers, receive: Receive, share: Share) -> bytes:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("the server takes no compressed bodies", status=415)
    share.check_size(int(headers.get("content-length", 0)))
    late = partial(ApiError, "the body took too long to arrive", status=408)
    with io.BytesIO() as body:
        async with share.arriving(lambda: _GRACE_S + share.size / _SLOWEST_BYTES_PER_S, late):
            while (message := await receive())["type"] == "http.request":
                await share.take(len(piece := message.get("body", b"")))
                body.write(piece)
                if not message.get("more_body"):
                    return body.getvalue()
    raise ApiError("the client left", status=CLIENT_LEFT)
