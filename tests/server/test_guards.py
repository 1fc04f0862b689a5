"""What a client may not do. Every address here is this process's own, or is never connected to."""

import base64
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network
from unittest.mock import Mock

import httpx2
import openai
import pytest
from client_calls import ask, clip, picture, speak
from server_stages import Parrot, parrot_engine, user
from serving import serving

from omni_runtime import ConfigError
from omni_runtime.cli import main
from omni_runtime.server.transport.listener import reserve

LIMIT = 200_000


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, target = self.path.partition("?")
        self.send_response({"/moved": 302, "/loop": 302, "/gone": 404}.get(route, 200))
        self.send_header("Location", target or route)
        self.end_headers()
        if route == "/slow":
            self.rfile.read()
        self.wfile.write(picture() + bytes(LIMIT // 2) * (route == "/large"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        files.asked, files.url = [], f"http://files.test:{files.server_port}"
        threading.Thread(target=files.serve_forever, args=[0.02], daemon=True).start()
        yield files
        files.shutdown()


@pytest.fixture(autouse=True)
def names(monkeypatch, files):
    """Look-ups come from this table, and the server can connect to `files` and nothing else."""
    table = {"files.test": ["127.0.0.1"], "127.0.0.1": ["127.0.0.1"]}
    send = httpx2.AsyncHTTPTransport.handle_async_request

    def look_up(host, port, *_, **__):
        if host not in table:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in table[host]]

    async def only_to_files(transport, request):
        if (request.url.host, request.url.port) != files.server_address:
            raise httpx2.ConnectError(f"would connect to {request.url.host}")
        return await send(transport, request)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", only_to_files)
    files.asked.clear()
    return table


@pytest.fixture(scope="module")
def strict():
    with parrot_engine() as omni, serving(omni, max_request_bytes=LIMIT) as server:
        yield server


@pytest.fixture(scope="module")
def lenient(strict, tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    settings = {
        "allowed_local_media_path": folder,
        "allowed_media_networks": [ip_network("127.0.0.1/32")],
        "allowed_media_domains": ["files.test", "*.cdn.test"],
    }
    with serving(strict.omni, max_request_bytes=LIMIT, **settings) as server:
        server.folder = folder
        yield server


def look(server, *urls):
    parts = [{"type": "image_url", "image_url": {"url": str(url)}} for url in urls]
    server.client.chat.completions.create(model="omni", messages=user(*parts))
    return Parrot.requests[-1].prompt.media["image"][0].shape


def refusal(call, *args, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*args, **fields)
    assert caught.value.status_code < 500
    return caught.value.body["message"]


def test_no_field_leads_to_a_local_file_or_a_private_address(strict, files, tmp_path, monkeypatch):
    (tmp_path / "own.wav").write_bytes(clip(900))
    monkeypatch.chdir(tmp_path)
    before, path = len(Parrot.requests), str(tmp_path / "own.wav")
    for source, problem in [
        (path, "reads no local files"),
        (f"file://{path}", "reads no local files"),
        (f"{files.url}/a", "private address"),
        *((name, "") for name in ("own.wav", "./own.wav", "~/own.wav", "en_US-john-medium")),
    ]:
        for kind in ("image", "audio", "video"):
            for part in (
                {"type": kind, kind: source},
                {"type": f"{kind}_url", f"{kind}_url": {"url": source}},
            ):
                assert problem in refusal(ask, strict, part)
        for file in (source, {"file_data": source}):
            assert problem in refusal(ask, strict, {"type": "file", "file": file})
        for key in ("voice", "ref_audio"):
            assert problem in refusal(speak, strict, extra_body={key: source})
            assert problem in refusal(ask, strict, modalities=["audio"], audio={key: source})
            assert problem in refusal(ask, strict, modalities=["audio"], extra_body={key: source})
    assert "as a string" in refusal(ask, strict, {"type": "video", "video": [path, path]})
    assert (len(Parrot.requests), files.asked) == (before, [])


def test_a_playlist_leads_nowhere(strict, files):
    address = f"http://127.0.0.1:{files.server_port}/a.ts"
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n".encode()
    create = strict.client.audio.transcriptions.create
    assert "cannot decode" in refusal(create, model="omni", file=("a.m3u8", playlist))
    assert not files.asked


def test_files_come_only_from_the_allowed_folder(lenient):
    folder, outside = lenient.folder, lenient.folder.with_name(f"{lenient.folder.name}-2")
    outside.mkdir()
    for place in (folder, outside):
        (place / "a b.png").write_bytes(picture())
    (folder / "voice.wav").write_bytes(clip(900))
    (folder / "large.png").write_bytes(picture() + bytes(LIMIT))
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    assert look(lenient, folder / "a b.png", (folder / "a b.png").as_uri()) == (3, 5, 3)
    speak(lenient, "a", str(folder / "voice.wav"))
    assert len(Parrot.requests[-1].voice.samples) == 900
    for name, problem in [
        (outside / "a b.png", "not under"),
        (outside / "absent.png", "not under"),
        (f"../{outside.name}/a b.png", "not under"),
        ("link/a b.png", "not under"),
        ("absent.png", "No such file"),
        ("pipe", "not a regular file"),
        ("nul\0.png", "cannot open"),
        ("large.png", "--max-request-bytes"),
    ]:
        assert problem in refusal(look, lenient, folder / name)


def test_only_public_addresses_are_connected_to(strict, names):
    for address in [
        *("127.0.0.2", "0.0.0.0", "10.1.2.3", "172.16.0.9", "192.168.1.1", "100.64.0.1"),
        *("169.254.7.7", "224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "::ffff:10.1.2.3"),
        *("64:ff9b::a01:203", "2002:a01:203::"),
    ]:
        names["some.test"] = ["1.2.3.4", address]
        assert "private address" in refusal(look, strict, "http://some.test/a")
    names["some.test"] = ["1.2.3.4"]
    assert "would connect to 1.2.3.4" in refusal(look, strict, "http://some.test/a")


def test_downloads_and_their_redirects(lenient, files, names):
    names["inner.cdn.test"] = ["127.0.0.2"]
    assert look(lenient, f"{files.url}/moved?/large") == (3, 5, 3)
    assert files.asked == ["/moved?/large", "/large"]
    for route, problem in [
        ("moved?http://inner.cdn.test/a", "private address"),
        ("moved?http://notcdn.test/a", "--allowed-media-domains"),
        (f"moved?file://{lenient.folder}/a.png", "must be http(s)"),
        ("moved?http://me@files.test/a", "user name"),
        ("moved?http://files.test:99999/a", "cannot fetch"),
        ("moved?http://absent.cdn.test/a", "no such name"),
        ("loop", "redirects more than"),
        ("gone", "status 404"),
    ]:
        assert problem in refusal(look, lenient, f"{files.url}/{route}")
    assert "--max-request-bytes" in refusal(look, lenient, *[f"{files.url}/large"] * 2)


def test_a_slow_download_is_given_up(strict, files):
    settings = {"allowed_media_networks": [ip_network("127.0.0.1/32")], "media_timeout": 0.1}
    with serving(strict.omni, **settings) as server:
        assert "--media-timeout" in refusal(look, server, f"{files.url}/slow")


def test_bodies_are_capped(strict):
    large = f"data:image/png;base64,{base64.b64encode(bytes(LIMIT)).decode()}"
    assert "--max-request-bytes" in refusal(look, strict, large)
    unannounced = strict.http.post("/v1/audio/speech", content=iter([b" " * LIMIT, b"{}"]))
    assert unannounced.status_code == 413
    packed = strict.http.post("/v1/audio/speech", headers={"content-encoding": "gzip"})
    assert packed.status_code == 415
    assert "20,000 values" in refusal(ask, strict, extra_body={"modalities": [[1] * 100] * 200})
    assert ask(strict, "a" + "," * 30_000).choices[0].finish_reason == "stop"


def test_headers_are_capped(strict):
    with socket.create_connection(("127.0.0.1", strict.http.base_url.port), 60) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nEndless: ".ljust(2**16 + 1, b"a"))
        assert sock.recv(12) == b"HTTP/1.1 400"


def test_the_key_guards_all_but_the_probes_and_the_page(strict):
    with serving(strict.omni, api_key=["one", "two"], enable_profiler=True) as server:
        paths = {route.path for route in server.server.config.app.app.routes}
        statuses = {path: server.http.get(path).status_code for path in paths}
        open_paths = {path for path, status in statuses.items() if status != 401}
        assert open_paths == {"/", "/playground/{name:path}", "/health", "/metrics"}
        assert server.client.with_options(api_key="two").models.list().data
        with pytest.raises(openai.AuthenticationError, match="is wrong"):
            server.client.with_options(api_key="on").models.list()


def test_other_pages_in_a_browser_are_kept_out(strict):
    def status(server, **headers):
        body = {"input": "a"}
        return server.http.post("/v1/audio/speech", json=body, headers=headers).status_code

    assert status(strict, origin=strict.url) == 200
    assert status(strict, origin="https://page.test") == 403
    assert status(strict, host="rebound.test", origin="http://rebound.test") == 403
    with serving(strict.omni, allowed_origins=["https://page.test"]) as server:
        assert status(server, origin="https://page.test") == 200
        assert status(server, origin="https://other.test") == 403


def test_a_wider_address_without_a_key_warns(monkeypatch, capsys):
    def stop(args, **_):
        assert args.model == "some/model"  # It was not taken for a second key.
        raise ConfigError("far enough")

    monkeypatch.setattr("omni_runtime.server.transport.listener.is_loopback", lambda _: False)
    monkeypatch.setattr("omni_runtime.AsyncOmni.from_cli_args", stop)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for flags, warns in [([], True), (["--api-key", "k"], False)]:
        assert main(["serve", "--port", "0", *flags, "some/model"])
        assert ("has no API key" in capsys.readouterr().err) == warns


def test_serve_starts_without_posix_calls_and_then_refuses_local_files(monkeypatch, capsys):
    def stop(*_, **__):
        raise ConfigError("far enough")

    monkeypatch.setattr("omni_runtime.cli.serve.sys", Mock(platform="win32", stderr=sys.stderr))
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(os, "supports_dir_fd", set())
    monkeypatch.setattr("omni_runtime.AsyncOmni.from_cli_args", stop)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "--port", "0"]) == 1
    assert "far enough" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["serve", "--allowed-local-media-path", "."])
    assert "cannot keep links" in capsys.readouterr().err


def test_a_port_is_held_while_the_stages_load_and_is_free_once_the_server_ends(strict):
    with reserve("127.0.0.1", 0) as taken, pytest.raises(ConfigError, match="already in use"):
        reserve(*taken.getsockname())
    with serving(strict.omni) as server:
        server.http.get("/health", headers={"connection": "close"})
    reserve("127.0.0.1", server.http.base_url.port).close()
