"""Fixtures and helpers for the tests of batch jobs."""

import json

import pytest
from helpers import TOY
from toy_stages import Writer

from omni_runtime.cli import main


@pytest.fixture
def seen(monkeypatch):
    """The requests that reach the toy writer, which is taught to read messages."""
    requests = []

    def prepare(_writer, request):
        requests.append(request)
        parts = [part for message in request.prompt.messages or () for part in message["content"]]
        words = [part.get("text", f"[{part['type']}]") for part in parts]
        return (request.prompt.text or " ".join(words)).split()

    monkeypatch.setattr(Writer, "prepare", prepare)
    return requests


@pytest.fixture
def job(tmp_path, seen):
    """Runs a job. Returns the exit status and the lines of results.jsonl, sorted by id."""

    def run(source, *flags):
        toy = ["--deploy-config", str(TOY), "--executor", "inline", "-o", str(tmp_path / "out")]
        status = main(["generate", "--input", str(source), *toy, *map(str, flags)])
        return status, records(tmp_path / "out")

    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def records(folder):
    log = folder / "results.jsonl"
    lines = log.read_text("utf-8").splitlines() if log.exists() else []
    return sorted(map(json.loads, lines), key=lambda record: (record["id"] or "", record["source"]))


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "".join(f"{json.dumps(row) if isinstance(row, dict) else row}\n" for row in rows)
    )
    return path
