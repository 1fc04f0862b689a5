"""The load generator of `bench --url`.

It often shares cores with the server, so it never decodes the audio. For the same reason it uses
the standard library's client: with httpx2, reading an event costs as much as serving it.
"""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from pydantic_core import from_json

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
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise ConfigError(f"--url: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ConfigError("--url must have the form http://HOST:PORT or https://HOST:PORT")
        if api_key and not api_key.isprintable():
            raise ConfigError("the API key holds a line break or another control character")
        tls = {"context": ssl.create_default_context()} if parts.scheme == "https" else {}
        kind: Any = HTTPSConnection if tls else HTTPConnection
        self._connection = partial(kind, parts.hostname, port, timeout=_CONNECT_TIMEOUT_S, **tls)
        self._url, self._prefix = url, quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self._headers = {"Content-Type": b"application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}".encode()
        listing = b"".join(self._answer("GET", "/v1/models"))
        try:
            served = json.loads(listing)["data"][0]
            model, modalities = model or served["id"], modalities or served["output_modalities"]
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{url} does not answer as `omni-runtime serve` does") from None
        speech = {"audio": {"format": "pcm16"}} if "audio" in modalities else {}
        self._request = {"model": model, "modalities": modalities, **speech}

    def stream(self, prompt: str, tokens: int) -> StreamRecord:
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
        for data in self._answer("POST", "/v1/chat/completions", json.dumps(request).encode()):
            events.feed(data)
        if not events.done:
            raise EngineGenerateError("a reply broke off before its end")
        return events.record

    def _answer(self, method: str, path: str, body: bytes | None = None) -> Iterator[bytes]:
        """Its pieces, as they arrive."""
        with closing(self._connection()) as connection:
            try:
                connection.connect()
            except OSError as error:
                raise OSError(f"cannot reach {self._url}: {error}") from None
            connection.sock.settimeout(None)  # Under load, a request may wait for long.
            try:
                connection.request(method, self._prefix + path, body, self._headers)
                with connection.getresponse() as response:
                    if (status := response.status) != 200:
                        reason = _reason(response.read())
                        raise EngineGenerateError(f"the server answered {status}: {reason}")
                    yield from iter(response.read1, b"")
            except HTTPException as error:
                raise OSError(f"the answer broke off, or cannot be read: {error!r}") from None


def _reason(refusal: bytes) -> str:
    try:
        return json.loads(refusal)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return repr(refusal[:200].decode(errors="replace"))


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
                try:
                    self._add(from_json(line[len(b"data:") :]), now)
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise OSError(f"the answer cannot be read: {error!r}") from None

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
