"""Fetches an http(s) URL with this program's rights. The server's guard builds on the same parts.

Both use httpx2's transports, as its clients read a redirect's body with no limit, and log each
URL. A body is taken as it comes and never unpacked, so the limits on its size hold.
"""

import functools
import ssl
import time
import urllib.request
from collections.abc import Callable, Generator

import httpx2

from ..errors import InputError

HEADERS = {"User-Agent": "omni-runtime", "Accept": "*/*", "Accept-Encoding": "identity"}
FAILURES = (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL)

_MAX_REDIRECTS = 10
_SILENCE_TIMEOUT_S, _DOWNLOAD_TIMEOUT_S = 30, 600

tls_context = functools.cache(ssl.create_default_context)


def download(source: str, check_size: Callable[[int], None]) -> Generator[bytes, None, None]:
    """The content, in blocks. `check_size` is told first what length the host announces."""
    deadline = time.monotonic() + _DOWNLOAD_TIMEOUT_S
    options = {"timeout": httpx2.Timeout(_SILENCE_TIMEOUT_S).as_dict()}
    try:
        url = httpx2.URL(source)
        for _ in range(_MAX_REDIRECTS + 1):
            with httpx2.HTTPTransport(tls_context(), proxy=_proxy_for(url)) as transport:
                request = httpx2.Request("GET", url, headers=HEADERS, extensions=options)
                if location := moved_to(response := transport.handle_request(request)):
                    url = url.join(location)
                    continue
                check_size(int(response.headers.get("content-length", 0)))
                for block in response.iter_raw():
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it takes more than {_DOWNLOAD_TIMEOUT_S} s")
                    yield block
                return
    except FAILURES as error:
        raise InputError(f"cannot fetch {source}: {error}") from error
    raise InputError(f"cannot fetch {source}: it redirects more than {_MAX_REDIRECTS} times")


def moved_to(response: httpx2.Response) -> str | None:
    """None if the response has the content."""
    if response.is_success:
        return None
    if not (response.has_redirect_location and response.headers["location"]):
        raise InputError(f"the URL answered with status {response.status_code}")
    return response.headers["location"]


def _proxy_for(url: httpx2.URL) -> str | None:
    """From `http_proxy`, `https_proxy` and `no_proxy`, or else from the system's settings."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
