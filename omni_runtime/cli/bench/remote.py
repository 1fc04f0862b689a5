"""The load generator of `bench --url`.

It often shares cores with the server, so it is one thread that parses HTTP with httptools and
never decodes the audio.
"""

import asyncio
import json
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import httptools

from ...errors import ConfigError, EngineGenerateError
from .measure import StreamRecord

_CONNECT_TIMEOUT_S = 30
_BYTES_PER_SAMPLE = 2


class RemoteServer:
    def __init__(
        self, url: str, api_key: str | None, model: str | None, modalities: list[str] | None
    ) -> None:
        """Without `model` and `modalities`, it asks the server for its own."""
        try:
            parts = urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise ConfigError(f"--url: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ConfigError("--url must have the form http://HOST:PORT or https://HOST:PORT")
        if api_key and not api_key.isprintable():
            raise ConfigError("the API key holds a line break or another control character")
        self._host, self._url = parts.hostname, url
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self._headers = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._request = asyncio.run(self._describe(model, modalities))

    def measure(self, requests: list[tuple[str, int]], concurrency: int) -> list[StreamRecord]:
        """A record for each prompt and reply length. One request that fails ends the run."""

        async def in_turn(slots: asyncio.Semaphore, prompt: str, tokens: int) -> StreamRecord:
            async with slots:
                return await self._stream(prompt, tokens)

        async def all_requests() -> list[StreamRecord]:
            slots = asyncio.Semaphore(concurrency)
            return await asyncio.gather(*(in_turn(slots, *request) for request in requests))

        return asyncio.run(all_requests())

    async def _describe(self, model: str | None, modalities: list[str] | None) -> dict[str, Any]:
        body = bytearray()
        await self._exchange("/v1/models", None, body.extend)
        try:
            served = json.loads(body)["data"][0]
            model, modalities = model or served["id"], modalities or served["output_modalities"]
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{self._url} does not answer as `omni-runtime serve` does") from None
        speech = {"audio": {"format": "pcm16"}} if "audio" in modalities else {}
        return {"model": model, "modalities": modalities, **speech}

    async def _stream(self, prompt: str, tokens: int) -> StreamRecord:
        request = self._request | {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
            "repetition_penalty": 1,
            "min_tokens": tokens,
            "max_completion_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events = ChatEvents()
        await self._exchange("/v1/chat/completions", request, events.feed)
        if not events.done:
            raise EngineGenerateError("a reply broke off before its end")
        return events.record

    async def _exchange(self, path: str, body: Any, on_body: Callable[[bytes], None]) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'POST' if data else 'GET'} {self._prefix}{path} HTTP/1.1\r\n{self._headers}"
            f"Content-Length: {len(data)}\r\n\r\n"
        )
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                transport, response = await asyncio.get_running_loop().create_connection(
                    lambda: _Response(on_body), self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            raise OSError(f"cannot reach {self._url}: {str(error) or 'it timed out'}") from None
        try:
            transport.write(head.encode() + data)
            await response.ended
        finally:
            transport.close()


class ChatEvents:
    """Turns the bytes of a streamed chat completion into a record, timed from its creation."""

    def __init__(self) -> None:
        self.record, self.done = StreamRecord(), False
        self._began, self._unfinished = time.perf_counter(), b""

    def feed(self, data: bytes) -> None:
        now = time.perf_counter() - self._began
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: [DONE]"):
                self.done = True
            elif line.startswith(b"data:"):
                self._add(json.loads(line[len(b"data:") :]), now)

    def _add(self, chunk: dict[str, Any], now: float) -> None:
        if "error" in chunk:
            raise EngineGenerateError(f"a reply failed: {chunk['error']['message']}")
        if chunk.get("usage"):
            self.record.tokens = chunk["usage"]["completion_tokens"]
        for choice in chunk["choices"]:
            content, audio = choice["delta"].get("content"), choice["delta"].get("audio") or {}
            if chunk.get("modality") == "audio" and not audio:  # vLLM-Omni's style.
                content, audio = None, {"data": content}
            self.record.add_text(content or audio.get("transcript") or "", now)
            if encoded := audio.get("data"):
                size = len(encoded) // 4 * 3 - encoded[-2:].count("=")
                self.record.add_audio(size // _BYTES_PER_SAMPLE, now)


class _Response(asyncio.Protocol):
    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)
        self._on_body, self._refusal = on_body, bytearray()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ or error  # What a callback raised.
            known = isinstance(cause, EngineGenerateError)
            self._end(cause if known else OSError(f"the answer cannot be read: {cause!r}"))

    def on_body(self, data: bytes) -> None:
        if self._parser.get_status_code() == 200:
            self._on_body(data)
        else:
            self._refusal += data

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) == 200:
            return self._end()
        try:
            reason = json.loads(self._refusal)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            reason = repr(self._refusal[:200].decode(errors="replace"))
        return self._end(EngineGenerateError(f"the server answered {status}: {reason}"))

    def connection_lost(self, error: Exception | None) -> None:
        self._end(ConnectionError("the server closed the connection before its answer ended"))

    def _end(self, error: BaseException | None = None) -> None:
        if self.ended.done():
            return
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
