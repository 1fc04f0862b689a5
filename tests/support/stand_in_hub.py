"""A Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class StandInHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.url = cache, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests, self.fetched, self.tokens = [], set(), set()
        self.silent_for = None
        """A request whose path holds this is accepted and never answered."""
        self.closing = threading.Event()
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN_PATH": str(cache / "token"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def take_over(self, monkeypatch):
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        for name, value in {  # The client read its variables when it was imported.
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_TOKEN_PATH": str(self.cache / "token"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)

    def publish(self, model, *sources, revision="main"):
        """A new commit, of folders and of mappings from names to bytes or JSON. None deletes."""
        files = {}
        for source in sources:
            if isinstance(source, Path):
                paths = filter(Path.is_file, source.rglob("*"))
                source = {path.relative_to(source).as_posix(): path.read_bytes() for path in paths}
            files |= source
        commit = hashlib.sha1(f"{self.cache}{len(self.commits)}".encode()).hexdigest()
        self.commits[model, commit] = {
            name: data if isinstance(data, bytes) else json.dumps(data).encode()
            for name, data in files.items()
            if data is not None
        }
        self.refs[model, revision] = commit
        return commit

    def fall_silent(self, path=""):
        self.silent_for = path
        self.requests.clear()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.tokens.add(self.headers.get("Authorization"))
        if hub.silent_for is not None and hub.silent_for in self.path:
            hub.closing.wait()
            with suppress(OSError):  # A client that is still there would otherwise try again.
                self.answer(404, b"")
            return
        model, route, revision, name = map(unquote, _ROUTE.match(urlsplit(self.path).path).groups())
        commit = hub.refs.get((model, revision), revision)
        if (files := hub.commits.get((model, commit))) is None:
            kind = "Revision" if any(model == known for known, _ in hub.refs) else "Repo"
            self.answer(404, b"", {"X-Error-Code": f"{kind}NotFound"})
        elif route == "revision":
            self.answer(200, json.dumps({"id": model, "sha": commit}).encode())
        elif route == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": _oid(data)}
                for path, data in files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif name in files:
            if self.command == "GET":
                hub.fetched.add(name)
            self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": _oid(files[name])})
        else:
            self.answer(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(data).hexdigest()
