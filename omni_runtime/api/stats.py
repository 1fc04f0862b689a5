"""One record of timings per request, for `log_stats`."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from tqdm.auto import tqdm

from ..errors import ConfigError
from ..ticket import Ticket

_SHOWN = ("first_text_ms", "first_audio_ms", "e2e_ms", "num_tokens_out", "audio_duration_s")


class StatsLog:
    def __init__(self, log_dir: Path | None) -> None:
        self._path = log_dir and log_dir / "requests.jsonl"
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch()
            except OSError as error:
                raise ConfigError(f"cannot write to log_dir: {error}") from error

    def __call__(self, ticket: Ticket) -> None:
        metrics = ticket.metrics()
        shown = " ".join(f"{key}={round(metrics[key], 1)}" for key in _SHOWN if key in metrics)
        _say(f"{ticket.request_id}: {ticket.error or shown}")
        if self._path:
            error = ticket.error and str(ticket.error)
            record = {"request_id": ticket.request_id, "error": error, **metrics}
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(record) + "\n")
            except OSError as problem:  # A full disk must not cost the caller a reply.
                _say(f"not written: {problem}")


def _say(line: str) -> None:
    with suppress(OSError):  # A closed pipe.
        tqdm.write(f"[stats] {line}", file=sys.stderr)
