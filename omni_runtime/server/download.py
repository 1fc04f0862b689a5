"""Fetches a client's URL from public addresses only."""

import asyncio
import functools
import io
import socket
import ssl
from collections.abc import Awaitable, Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import h11

from ..errors import InputError
from .settings import ServerSettings

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 16_384
_CONNECT_TIMEOUT_S = 5
_READ_BYTES = 2**16
_GLOBAL_IPV6, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Not public, though `is_global` says so in some versions of Python. The last is Azure's host agent.
_ALSO_PRIVATE = [ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")]

_Spend = Callable[[int], Awaitable[None]]


async def download(url: str, settings: ServerSettings, spend: _Spend) -> bytes:
    """`spend` is told of the bytes before they are kept. It may wait, or refuse them."""
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            result = await _get(_checked(url, settings), settings, spend)
            if isinstance(result, bytes):
                return result
            url = urljoin(url, result)
    except InputError:
        raise
    except (OSError, ValueError, h11.ProtocolError) as error:
        raise InputError(f"cannot fetch the URL: {error or type(error).__name__}") from error
    raise InputError(f"the URL redirects more than {_MAX_REDIRECTS} times")


def _checked(url: str, settings: ServerSettings) -> SplitResult:
    if len(url) > _MAX_URL_LENGTH:
        raise InputError(f"the URL is longer than {_MAX_URL_LENGTH:,} characters")
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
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


async def _connect(
    url: SplitResult, settings: ServerSettings
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """To the very address that was checked: a second look-up could give another."""
    host, port = _ascii(url.hostname or ""), url.port or _PORTS[url.scheme]
    found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if not all(_is_allowed(ip_address(address), settings) for address in addresses):
        raise InputError(
            f"'{host}' is a private address, which the server does not fetch from; send the "
            "bytes in a data URL, or start it with --allowed-media-networks"
        )
    tls = await asyncio.to_thread(_tls_context) if url.scheme == "https" else None
    failure = OSError("it has no address")
    for address in addresses:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                name = host if tls else None
                return await asyncio.open_connection(address, port, ssl=tls, server_hostname=name)
        except OSError as error:
            failure = error
    raise InputError(f"cannot connect to '{host}': {str(failure) or 'it does not answer'}")


_tls_context = functools.cache(ssl.create_default_context)


async def _get(url: SplitResult, settings: ServerSettings, spend: _Spend) -> bytes | str:
    """The content, or where it has moved to."""
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    request = h11.Request(
        method="GET",
        target=quote(target, safe="%/:?[]@!$&'()*+,;="),
        headers=[
            ("Host", url.netloc.encode("idna").decode()),
            ("User-Agent", "omni-runtime"),
            ("Accept", "*/*"),
            ("Accept-Encoding", "identity"),
            ("Connection", "close"),
        ],
    )
    reader, writer = await _connect(url, settings)
    http, content = h11.Connection(h11.CLIENT), io.BytesIO()
    try:
        writer.write(http.send(request) + (http.send(h11.EndOfMessage()) or b""))
        while not isinstance(part := http.next_event(), h11.EndOfMessage):
            await asyncio.sleep(0)  # One read may hold thousands of tiny parts.
            if part is h11.NEED_DATA:
                http.receive_data(await reader.read(_READ_BYTES))
            elif isinstance(part, h11.Data):
                await spend(len(part.data))
                content.write(part.data)
            elif isinstance(part, h11.Response) and part.status_code != 200:
                location = dict(part.headers).get(b"location")
                if part.status_code not in _REDIRECTS or not location:
                    raise InputError(f"the URL answered with status {part.status_code}")
                return location.decode(errors="replace")
            elif not isinstance(part, h11.Response | h11.InformationalResponse):
                raise InputError("the URL's server closed the connection")
        return content.getvalue()
    finally:
        content.close()
        writer.transport.abort()
