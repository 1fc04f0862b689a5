"""For `log_stats`: a line for each request, and at the end a table of the stages and edges."""

import json
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..coordinator import Ticket
from ..coordinator.status import stages_in_use
from ..errors import ConfigError

_SHOWN = ("first_text_ms", "first_audio_ms", "e2e_ms", "num_tokens_out", "audio_duration_s")
_EDGE_SUMS = ("messages", "bytes_inline", "bytes_shared", "send_s")

_Row = dict[str, Any]


class StatsLog:
    def __init__(self, log_dir: Path | None) -> None:
        self._folder = log_dir
        self._active: list[tuple[float, float]] = []
        """The stretches of time, apart and in order, in which some request was under way."""
        if log_dir:
            try:
                log_dir.mkdir(parents=True, exist_ok=True)
                (log_dir / "requests.jsonl").touch()
            except OSError as error:
                raise ConfigError(f"cannot write to log_dir: {error}") from error

    def __call__(self, ticket: Ticket) -> None:
        began = ticket.began
        while self._active and self._active[-1][1] >= began:
            began = min(began, self._active.pop()[0])
        self._active.append((began, time.perf_counter()))
        metrics = ticket.metrics()
        shown = " ".join(f"{key}={round(metrics[key], 1)}" for key in _SHOWN if key in metrics)
        _say(f"{ticket.request_id}: {ticket.error or shown}")
        error = ticket.error and str(ticket.error)
        self._append(
            "requests.jsonl", [{"request_id": ticket.request_id, "error": error, **metrics}]
        )

    def summarise(self, status: dict[str, Any]) -> None:
        if not (active_s := sum(ended - began for began, ended in self._active)):
            return
        stages = [_stage_row(stage, active_s) for stage in stages_in_use(status)]
        slowest = max(stages, key=lambda row: row["busy_share"])
        for row in stages:
            row["is_bottleneck"] = row is slowest
        edges = _edge_rows(status)
        self._append("stages.jsonl", stages)
        self._append("edges.jsonl", edges)
        stage_cells = {
            "stage": "{stage}",
            "replicas": "{replicas}",
            "requests": "{requests}",
            "steps": "{steps}",
            "batch": "{mean_batch:.1f}",
            "ms/step": "{step_ms:.1f}",
            "step s": "{busy_s:.2f}",
            "prepare s": "{prepare_s:.2f}",
            "busy": "{busy_share:.0%}",
            "restarts": "{restarts}",
        }
        edge_cells = {
            "edge": "{from} -> {to}",
            "messages": "{messages}",
            "inline bytes": "{bytes_inline:,}",
            "shared bytes": "{bytes_shared:,}",
            "send s": "{send_s:.3f}",
        }
        for line in (*_table(stage_cells, stages), *_table(edge_cells, edges)):
            _say(line)
        part = "prepare" if slowest["prepare_s"] > slowest["busy_s"] else "steps"
        _say(
            f"Bottleneck: {slowest['stage']} ({part}), busy for {slowest['busy_share']:.0%} of "
            f"the {active_s:.1f} s in which requests were under way"
        )

    def _append(self, name: str, rows: list[_Row]) -> None:
        if self._folder:
            try:
                with (self._folder / name).open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)
            except OSError as problem:  # A full disk must not cost the caller a reply.
                _say(f"not written: {problem}")


def _stage_row(stage: dict[str, Any], active_s: float) -> _Row:
    replicas = stage["replicas"]
    keys = ("requests", "steps", "stepped", "busy_s", "prepare_s", "restarts")
    row = {key: sum(replica[key] for replica in replicas) for key in keys}
    steps = max(1, row["steps"])
    means = {"mean_batch": row.pop("stepped") / steps, "step_ms": 1000 * row["busy_s"] / steps}
    # `prepare` runs beside the steps, so their times can add up to more than there was.
    share = min(1.0, (row["busy_s"] + row["prepare_s"]) / (len(replicas) * active_s))
    return {"stage": stage["name"], "replicas": len(replicas), **row, **means, "busy_share": share}


def _edge_rows(status: dict[str, Any]) -> list[_Row]:
    names = {stage["stage_id"]: stage["name"] for stage in stages_in_use(status)} | {None: "caller"}
    sums: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for edge in status["edges"]:
        ends = (names[edge["from_stage"]], names[edge["to_stage"]])
        sums[ends].update({key: edge[key] for key in _EDGE_SUMS})
    return [{"from": ends[0], "to": ends[1], **sent} for ends, sent in sums.items()]


def _table(cells: dict[str, str], rows: list[_Row]) -> list[str]:
    lines = [list(cells), *([cell.format_map(row) for cell in cells.values()] for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([line[0].ljust(first), *map(str.rjust, line[1:], others)]) for line in lines]


def _say(line: str) -> None:
    with suppress(OSError, ValueError):  # A closed pipe or file.
        tqdm.write(f"[stats] {line}", file=sys.stderr)
