"""What the server's downloads and the Python API's have in common, against hosts on loopback."""

import asyncio
import gzip
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import pytest

from omni_runtime import InputError
from omni_runtime.media.download import tls_context
from omni_runtime.media.settings import ImageReading
from omni_runtime.media.sources import open_source
from omni_runtime.server.download import download
from omni_runtime.server.settings import ServerSettings

PACKED = gzip.compress(bytes(10**6))
ANSWERS = {
    "/packed": (200, {"Content-Encoding": "gzip"}, PACKED),
    "/moved": (302, {"Location": "/%C3%A9 b", "Content-Length": 10**12}, b""),
    "/loop": (302, {"Location": "/loop"}, b""),
    "/cut": (200, {"Content-Length": 9}, b"abc"),
    "/huge": (200, {"Content-Length": 10**12}, b""),
}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self)
        status, headers, body = ANSWERS.get(self.path, (200, {}, self.path.encode()))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hosting(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.asked, host.url = [], f"http{'s' * bool(tls)}://files.test:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture
def host():
    with hosting() as host:
        yield host


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    """Every name leads to loopback."""
    names = []

    def look_up(name, port, *_, **__):
        names.append(name)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")
    return names


def for_the_api(url):
    with open_source(url, ImageReading()) as file:
        return file.read()


def for_a_client(url):
    settings = ServerSettings(allowed_media_networks=[ip_network("127.0.0.1/32")])
    return asyncio.run(download(url, settings, lambda _: asyncio.sleep(0)))


both = pytest.mark.parametrize("fetch", [for_the_api, for_a_client])


@both
def test_nothing_is_unpacked_and_no_redirects_body_is_read(fetch, host):
    assert fetch(f"{host.url}/packed") == PACKED
    assert fetch(f"{host.url}/moved") == fetch(f"{host.url}/é b#c") == b"/%C3%A9%20b"
    assert {request.headers["Host"] for request in host.asked} == {host.url.partition("//")[2]}
    for path, problem in [("cut", "received 3 bytes, expected 9"), ("loop", "redirects more than")]:
        with pytest.raises(InputError, match=problem):
            fetch(f"{host.url}/{path}")


def test_an_announced_size_is_refused_at_once(host):
    with pytest.raises(InputError, match="max_bytes"):
        for_the_api(f"{host.url}/huge")


def test_only_the_python_api_goes_through_the_environments_proxy(host, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{host.server_port}")
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{host.server_port}")
    assert for_the_api(f"{host.url}/a") == f"{host.url}/a".encode()  # As a proxy is asked.
    assert for_a_client(f"{host.url}/a") == b"/a"
    monkeypatch.setenv("no_proxy", "files.test")
    assert for_the_api(f"{host.url}/a") == b"/a"
    assert not any("Authorization" in request.headers for request in host.asked)


def test_a_clients_host_is_looked_up_once_for_each_request(host, looked_up):
    for_a_client(f"{host.url}/moved")
    assert looked_up == ["files.test"] * 2


@both
@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_tls_is_checked_against_the_name(fetch, tmp_path, monkeypatch, request):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    make += " -addext subjectAltName=DNS:files.test,IP:127.0.0.1 -keyout key -out certificate"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    request.addfinalizer(tls_context.cache_clear)
    with hosting(tls) as host:
        with pytest.raises(InputError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(f"{host.url}/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        tls_context.cache_clear()
        assert fetch(f"{host.url}/a") == b"/a"
        with pytest.raises(InputError, match="Hostname mismatch"):
            fetch(f"{host.url.replace('files', 'other')}/a")
