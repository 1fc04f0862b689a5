"""Prometheus metrics: counted from each request's deltas, or read from the engine's status."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..coordinator.status import all_stages
from ..deploy.schema import HEARING, StageConfig
from ..request.outputs import OmniRequestOutput

_SECONDS = (0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 320)
_DELAYS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 5, 10)
_REPLICA = ("stage", "stage_name", "replica")
_EDGE = ("from_stage", "from_replica", "to_stage", "to_replica")

_Table = Mapping[str, tuple[Any, str, str]]
"""By a key of the status: the metric's type, name and meaning."""
_OF_ALL: _Table = {
    "in_flight": (GaugeMetricFamily, "http_requests_in_flight", "Requests being served"),
    "calls": (GaugeMetricFamily, "calls_open", "Live calls under way"),
    "running": (GaugeMetricFamily, "num_requests_running", "Requests in the stages"),
    "waiting": (GaugeMetricFamily, "num_requests_waiting", "Requests queued for the stages"),
    "bytes_decoded": (CounterMetricFamily, "media_decoded_bytes", "Pixels and samples decoded"),
    "bytes_sent": (CounterMetricFamily, "media_sent_bytes", "Pixels and samples sent to stage 0"),
}
_OF_REPLICAS: _Table = {
    "up": (GaugeMetricFamily, "stage_up", "1 while the replica runs"),
    "running": (GaugeMetricFamily, "stage_running_requests", "Requests being worked on"),
    "waiting": (GaugeMetricFamily, "stage_waiting_requests", "Requests queued in the replica"),
    "restarts": (CounterMetricFamily, "stage_restarts", "Restarts of the replica"),
    "requests": (CounterMetricFamily, "stage_finished_requests", "Requests finished"),
    "prepare_s": (CounterMetricFamily, "stage_prepare_seconds", "Time spent preparing requests"),
    "steps": (CounterMetricFamily, "stage_steps", "Steps taken"),
    "busy_s": (CounterMetricFamily, "stage_busy_seconds", "Time spent in steps"),
}
_OF_EDGES: _Table = {
    "messages": (CounterMetricFamily, "transfer_messages", "Messages sent"),
    "bytes_inline": (CounterMetricFamily, "transfer_inline_bytes", "Bytes sent in envelopes"),
    "bytes_shared": (CounterMetricFamily, "transfer_shared_bytes", "Bytes sent in shared memory"),
    "send_s": (CounterMetricFamily, "transfer_send_seconds", "Time spent sending"),
}


class Metrics:
    def __init__(self, model: str, stages: list[StageConfig]) -> None:
        self._model = model
        self._stage_names = {str(each.stage_id): each.name for each in stages} | {HEARING: HEARING}
        self._registry = CollectorRegistry()
        disable_created_metrics()  # They would be a further series beside each counter.

        def make(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            names = ("model_name", *labels)
            return kind(f"omni_{name}", meaning, names, registry=self._registry, **options)

        def timing(name: str, meaning: str, *labels: str) -> Any:
            return make(Histogram, f"{name}_seconds", meaning, *labels, buckets=_SECONDS)

        self._responses = make(Counter, "http_requests", "Requests answered", "route", "status")
        self._prompt_tokens = make(Counter, "prompt_tokens", "Tokens read")
        self._reply_tokens = make(Counter, "generation_tokens", "Tokens written")
        self._audio = make(Counter, "audio_seconds", "Speech made", *_REPLICA)
        self._transcribed = make(Counter, "transcribed_seconds", "Sound written down")
        self._latency = timing("e2e_request_latency", "From a request's start to its end")
        self._first_text = timing("time_to_first_text", "Time to first text", *_REPLICA)
        self._first_audio = timing("time_to_first_audio", "Time to first audio", *_REPLICA)
        self._stage_time = timing("stage_gen_time", "A request's time in a stage", *_REPLICA[:2])
        meaning = "A request's time over the length of its speech"
        self._factor = make(Histogram, "real_time_factor", meaning, *_REPLICA, buckets=_FACTORS)
        meaning = "Calls refused, as --max-calls were under way"
        self._refused_calls = make(Counter, "calls_refused", meaning).labels(model)
        meaning = "From a caller's last word to the reply's first sound"
        self._call_delay = make(Histogram, "call_delay_seconds", meaning, "part", buckets=_DELAYS)

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(self._model, route, status).inc()

    def count_refused_call(self) -> None:
        self._refused_calls.inc()

    def count_call_reply(self, totals: Mapping[str, Any], delay_ms: Mapping[str, float]) -> None:
        self._prompt_tokens.labels(self._model).inc(totals.get("num_tokens_in", 0))
        self._reply_tokens.labels(self._model).inc(totals.get("num_tokens_out", 0))
        for part, milliseconds in delay_ms.items():
            self._call_delay.labels(self._model, part).observe(milliseconds / 1000)

    def count_reply(self, finals: list[OmniRequestOutput]) -> None:
        model, totals = self._model, finals[-1].metrics
        self._prompt_tokens.labels(model).inc(totals["num_tokens_in"])
        self._reply_tokens.labels(model).inc(totals["num_tokens_out"])
        self._latency.labels(model).observe(totals["e2e_ms"] / 1000)
        for stage, used in totals["stage_metrics"].items():
            name = self._stage_names[stage]
            self._stage_time.labels(model, stage, name).observe(used["gen_ms"] / 1000)
        for final in finals:
            stage = HEARING if final.transcript else final.stage_id
            labels = (model, stage, self._stage_names[str(stage)], final.replica_id)
            if final.transcript:
                self._transcribed.labels(model).inc(final.transcript.duration)
            is_audio = final.final_output_type == "audio"
            if (first_ms := totals.get(f"first_{final.final_output_type}_ms")) is not None:
                first = self._first_audio if is_audio else self._first_text
                first.labels(*labels).observe(first_ms / 1000)
            if is_audio and (seconds := totals["audio_duration_s"]):
                self._audio.labels(*labels).inc(seconds)
                self._factor.labels(*labels).observe(final.metrics["e2e_ms"] / 1000 / seconds)

    def render(self, status: dict[str, Any], in_flight: int, calls: int) -> bytes:
        """`status` is empty if the engine has none to give."""
        totals = {"in_flight": in_flight, "calls": calls}
        totals |= {**status.get("requests", {}), **status.get("media", {})}
        replicas = {
            (stage["stage_id"], stage["name"], index): own | {"up": own["state"] == "running"}
            for stage in all_stages(status)
            for index, own in enumerate(stage["replicas"])
        }
        edges = {_ends(edge): edge for edge in status.get("edges", ())}
        families = [
            *self._registry.collect(),
            *self._families(_OF_ALL, (), {(): totals}),
            *self._families(_OF_REPLICAS, _REPLICA, replicas),
            *self._families(_OF_EDGES, _EDGE, edges),
        ]
        collector: Any = SimpleNamespace(collect=lambda: families)
        return generate_latest(collector)

    def _families(
        self, table: _Table, labels: tuple[str, ...], rows: dict[Any, dict[str, Any]]
    ) -> Iterator[Metric]:
        for key, (kind, name, meaning) in table.items():
            family = kind(f"omni_{name}", meaning, labels=("model_name", *labels))
            for place, values in rows.items():
                if key in values:
                    family.add_metric([self._model, *map(str, place)], values[key])
            yield family


def _ends(edge: dict[str, Any]) -> tuple[Any, ...]:
    to = ("caller", 0) if edge["to_stage"] is None else (edge["to_stage"], edge["to_replica"])
    return edge["from_stage"], edge["from_replica"], *to
