"""Fetches a client's URL from public addresses only."""

import asyncio
import io
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import httpx2

from ..errors import InputError
from ..media.download import FAILURES, HEADERS, moved_to, tls_context
from .settings import ServerSettings

_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 16_384
_CONNECT_TIMEOUT_S = 5
_GLOBAL_IPV6, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Not public, though `is_global` says so in some versions of Python. The last is Azure's host agent.
_ALSO_PRIVATE = [ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")]


async def download(
    url: str, settings: ServerSettings, spend: Callable[[int], Awaitable[None]]
) -> bytes:
    """`spend` is told of the bytes before they are kept. It may wait, or refuse them."""
    tls = await asyncio.to_thread(tls_context)
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            # One for each request, so that no connection serves a name that TLS did not check.
            async with httpx2.AsyncHTTPTransport(tls) as transport:
                response = await _ask(transport, _checked(url, settings), settings)
                if location := moved_to(response):
                    url = urljoin(url, location)
                    continue
                with io.BytesIO() as content:
                    async with aclosing(response.aiter_raw()) as blocks:
                        async for block in blocks:
                            await spend(len(block))
                            content.write(block)
                            await asyncio.sleep(0)  # One read may hold thousands of tiny blocks.
                    return content.getvalue()
    except InputError:
        raise
    except FAILURES as error:
        raise InputError(f"cannot fetch the URL: {str(error) or type(error).__name__}") from error
    raise InputError(f"the URL redirects more than {_MAX_REDIRECTS} times")


def _checked(url: str, settings: ServerSettings) -> SplitResult:
    if len(url) > _MAX_URL_LENGTH:
        raise InputError(f"the URL is longer than {_MAX_URL_LENGTH:,} characters")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError("a URL, and any that it redirects to, must be http(s) and name a host")
    if parts.username is not None:
        raise InputError("a URL may not hold a user name or password")
    host, domains = _ascii(parts.hostname), map(_ascii, settings.allowed_media_domains)
    if settings.allowed_media_domains and not any(
        host == domain or (domain.startswith("*.") and host.endswith(domain[1:]))
        for domain in domains
    ):
        raise InputError(f"the host '{host}' is not in the server's --allowed-media-domains")
    return parts


def _ascii(host: str) -> str:
    return host.encode("idna").decode().lower().removesuffix(".")


def _is_allowed(address: IPv4Address | IPv6Address, settings: ServerSettings) -> bool:
    if isinstance(address, IPv6Address):  # These forms lead to an IPv4 address.
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in settings.allowed_media_networks):
        return True
    if address.is_multicast or any(address in network for network in _ALSO_PRIVATE):
        return False
    return address.is_global and (address.version == 4 or address in _GLOBAL_IPV6)


async def _ask(
    transport: httpx2.AsyncHTTPTransport, url: SplitResult, settings: ServerSettings
) -> httpx2.Response:
    """At the very address that was checked: a second look-up could give another."""
    host = _ascii(url.hostname or "")
    found = await asyncio.to_thread(socket.getaddrinfo, host, url.port, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if not all(_is_allowed(ip_address(address), settings) for address in addresses):
        raise InputError(
            f"'{host}' is a private address, which the server does not fetch from; send the "
            "bytes in a data URL, or start it with --allowed-media-networks"
        )
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    path = quote(target, safe="%/:?[]@!$&'()*+,;=").encode()
    headers = {"Host": url.netloc.encode("idna").decode(), **HEADERS}
    options = {"sni_hostname": host, "timeout": {"connect": _CONNECT_TIMEOUT_S}}
    cause = "it has no address"
    for address in addresses:
        pinned = httpx2.URL(scheme=url.scheme, host=address, port=url.port, raw_path=path)
        request = httpx2.Request("GET", pinned, headers=headers, extensions=options)
        try:
            return await transport.handle_async_request(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            cause = str(error) or "it does not answer"
    raise InputError(f"cannot connect to '{host}': {cause}")
