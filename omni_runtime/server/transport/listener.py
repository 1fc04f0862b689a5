"""The listening socket, and uvicorn on it."""

import asyncio
import ipaddress
import socket
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType

import uvicorn

from ...api.async_omni import AsyncOmni
from ...errors import ConfigError
from ..app import build_app
from ..service import Service
from ..settings import ServerSettings
from . import websocket

_KEEP_ALIVE_S = 75  # Longer than clients and proxies keep theirs, so that they close first.
_STALLED_CLIENT_MS = 300_000
_LAST_WORDS_S = 2
_MAX_HEADER_BYTES = 2**16
_MAX_EVENT_BYTES = 21 * 2**20  # The base64 of the 15 MiB of sound that OpenAI takes at once.
_THREADS = 64  # Slow look-ups of clients' hosts must leave some for encoding speech.


def reserve(host: str, port: int) -> socket.socket:
    """Hold the port. Connections are refused until a `Server` runs on it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
        sock = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on '{host}': {error}") from error
    try:
        try:  # With SO_REUSEADDR, a second server could bind it too, and fail only after loading.
            sock.bind(address)
        except OSError:  # The connections of an earlier run may linger.
            _allow_reuse(sock)
            sock.bind(address)
    except OSError as error:
        sock.close()
        raise ConfigError(
            f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port"
        ) from error
    with suppress(AttributeError, OSError):  # Frees the place of a client that reads no more.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
    return sock


def _allow_reuse(sock: socket.socket) -> None:
    if sys.platform != "win32":  # There it lets a socket take a port that another listens on.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def is_loopback(sock: socket.socket) -> bool:
    return ipaddress.ip_address(sock.getsockname()[0]).is_loopback


def url_of(sock: socket.socket, has_tls: bool = False) -> str:
    host, port = sock.getsockname()[:2]
    scheme = "https" if has_tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class Server(uvicorn.Server):
    """The first signal lets requests finish, for up to `drain_timeout`. A second ends them."""

    def __init__(
        self,
        omni: AsyncOmni,
        settings: ServerSettings,
        sock: socket.socket,
        on_ready: Callable[[], object] = lambda: None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.service, self._sock, self._on_ready = Service(omni, settings), sock, on_ready
        self._impatient = False
        config = uvicorn.Config(
            build_app(self.service, is_loopback(sock)),
            # httptools takes headers of any size, and drops the body after an offer of HTTP/2.
            http="h11",
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            lifespan="off",
            ws=websocket.WebSocket,
            ws_max_size=min(settings.max_request_bytes, _MAX_EVENT_BYTES),
            ws_per_message_deflate=False,  # It would cost each piece of sound some time.
            ws_ping_interval=websocket.PING_INTERVAL_S,
            ws_ping_timeout=websocket.PING_TIMEOUT_S,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_reuse(self._sock)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "server"))
        await super().startup([self._sock])
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again afterwards, and the stages would not be closed."""
        self._impatient, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.lines.draining.set()
        draining = asyncio.create_task(super().shutdown(sockets))
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.service.settings.drain_timeout
        while not draining.done() and not self._impatient and clock() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        self.service.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(draining, _LAST_WORDS_S)
