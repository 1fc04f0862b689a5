"""Who may call: the API key, and the checks against other pages in the user's browser."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .settings import ServerSettings

_OPEN_PATHS = ("/", "/health", "/metrics")
_OPEN_FOLDER = "/playground/"


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, on_loopback: bool) -> None:
        self._app, self._origins = app, settings.allowed_origins
        self._keys = [key.encode() for key in settings.api_key]
        # A wider server goes by names that it cannot know, and a key stops other pages anyway.
        self._checks_host = on_loopback and not self._keys
        self._host_names = {"localhost", *map(_host_name, self._origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                headers = Headers(scope=scope)
                if self._checks_host:
                    self._check_host(headers)
                self._check_origin(scope["method"], headers)
                # Callers are told apart by their key, or else by their address.
                address = scope["client"][0] if scope.get("client") else ""
                scope["caller"] = self._checked_key(scope["path"], headers) or address
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """A stranger's page can point its own domain at 127.0.0.1, and then read the answers."""
        name = _host_name(f"//{headers.get('host', 'localhost')}")
        if name not in self._host_names and not name.endswith(".localhost") and not _is_ip(name):
            problem = f"a server on loopback with no key does not answer to the name '{name}'"
            advice = "start it with --api-key, or name this origin in --allowed-origins"
            raise ApiError(f"{problem}; {advice}", status=403, code="host_not_allowed")

    def _check_origin(self, method: str, headers: Headers) -> None:
        """Any page may post to any address, with no question asked first."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if method in ("GET", "HEAD") or origin in self._origins or "*" in self._origins:
            return
        if site is not None:  # It stays right behind a proxy that rewrites the host.
            is_own = site in ("same-origin", "none")
        else:
            is_own = origin is None or origin.partition("://")[2] == headers.get("host")
        if not is_own:
            problem = f"a page from '{origin}' may not call this server; see --allowed-origins"
            raise ApiError(problem, status=403, code="origin_not_allowed")

    def _checked_key(self, path: str, headers: Headers) -> str | None:
        if not self._keys or path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if not any(hmac.compare_digest(given, key) for key in self._keys):
            problem = "the API key is wrong" if given else "this server needs an API key"
            advice = "send it as 'Authorization: Bearer KEY'"
            raise ApiError(f"{problem}; {advice}", status=401, code="invalid_api_key")
        return token.strip()


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or "?"
    except ValueError:
        return "?"


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
