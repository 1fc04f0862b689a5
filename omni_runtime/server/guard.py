"""Who may call: the API key, and the checks against other pages in the user's browser."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .realtime.secrets import PREFIX
from .service import Service

_OPEN_PATHS = ("/", "/health", "/metrics")
_OPEN_FOLDER = "/playground/"
_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A page cannot give a WebSocket any header.


class Guard:
    def __init__(self, app: ASGIApp, service: Service, on_loopback: bool) -> None:
        settings, self._secrets = service.settings, service.client_secrets
        self._app, self._origins = app, settings.allowed_origins
        self._keys = [key.encode() for key in settings.api_key]
        # A wider server goes by names that it cannot know, and a key stops other pages anyway.
        self._checks_host = on_loopback and not self._keys
        self._host_names = {"localhost", *map(_host_name, self._origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            if self._checks_host:
                self._check_host(headers)
            # A WebSocket's handshake is a GET, but any page may open one and read from it.
            if scope["type"] == "websocket" or scope["method"] not in ("GET", "HEAD"):
                self._check_origin(headers)
            # Callers are told apart by their key, or else by their address.
            address = scope["client"][0] if scope.get("client") else ""
            scope["caller"] = self._checked_key(scope, _given_key(scope, headers)) or address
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

    def _check_origin(self, headers: Headers) -> None:
        """Any page may post to any address, with no question asked first."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin in self._origins or "*" in self._origins:
            return
        if site is not None:  # It stays right behind a proxy that rewrites the host.
            is_own = site in ("same-origin", "none")
        else:
            is_own = origin is None or origin.partition("://")[2] == headers.get("host")
        if not is_own:
            problem = f"a page from '{origin}' may not call this server; see --allowed-origins"
            raise ApiError(problem, status=403, code="origin_not_allowed")

    def _checked_key(self, scope: Scope, given: str) -> str | None:
        if any(hmac.compare_digest(given.encode("latin-1"), key) for key in self._keys):
            return given
        is_call, path = scope["type"] == "websocket", scope["path"]
        if is_call and given.startswith(PREFIX):  # Even with no key: it carries a session.
            if (secret := self._secrets.find(given)) is None:
                raise _bad_key("the client secret is wrong, or has expired")
            scope["client_secret"] = secret
            return given
        is_open = not is_call and (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER))
        if is_open or not self._keys:
            return None
        if given.startswith(PREFIX):
            raise _bad_key("a client secret opens calls, and nothing else")
        problem = "the API key is wrong" if given else "this server needs an API key"
        raise _bad_key(f"{problem}; send it as 'Authorization: Bearer KEY'")


def _given_key(scope: Scope, headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered = (name for name in scope.get("subprotocols", ()) if name.startswith(_KEY_SUBPROTOCOL))
    return next(offered, "").removeprefix(_KEY_SUBPROTOCOL)


def _bad_key(problem: str) -> ApiError:
    return ApiError(problem, status=401, code="invalid_api_key")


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
