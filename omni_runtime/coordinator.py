"""Routes requests and hands their output to the caller. Data between stages never passes here."""

import secrets
import threading
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from .deploy.placement import WorkerPlan
from .deploy.schema import DeployConfig, StageConfig
from .errors import EngineDeadError, EngineGenerateError, InputError
from .hosts.base import Host
from .hosts.lane import Lane
from .hosts.messages import Abort, Address, Failure, Hop, Message, Numbered, Open
from .prompts import HEAR_VIDEOS, ParsedPrompt, decode_media, decode_voice
from .sampling_params import SamplingParams, derive_seed
from .stage import Chunk
from .ticket import Ticket

_DECODE_THREADS = 4


class Coordinator:
    """Safe to call from any thread. Every submitted ticket ends exactly once."""

    def __init__(
        self,
        config: DeployConfig,
        plans: list[WorkerPlan],
        host: Host,
        on_end: Callable[[Ticket], None] | None = None,
    ) -> None:
        self._config, self._plans, self._host, self._on_end = config, plans, host, on_end
        self.output_types = [
            stage.final_output_type
            for plan in plans
            for stage in plan.stages
            if stage.final_output_type and not plan.replica
        ]
        self._tickets: dict[str, Ticket] = {}
        self._load: Counter[Address] = Counter()
        self._dead: dict[Address, str] = {}
        self._decoding = Lane("media", _DECODE_THREADS)
        # Re-entrant, as garbage collection can close an abandoned stream on any thread.
        self._lock = threading.RLock()
        self.closed = False

    def submit(self, ticket: Ticket, parsed: ParsedPrompt, sampling: list[SamplingParams]) -> None:
        """Start a request; `parsed.modalities` is set. Failures reach the ticket's sink."""
        wanted = parsed.modalities or []
        ticket.prompt_text = parsed.prompt.text
        stages = self._config.stages_for(wanted)
        with self._lock:
            self._tickets[ticket.key] = ticket
            try:
                ticket.route = self._route(stages, wanted, _seeded(sampling))
            except EngineDeadError as error:
                self._end(ticket, error)
                return
            ticket.unfinished = {
                stage.stage_id: stage.final_output_type
                for stage in stages
                if stage.final_output_type and stage.final_output_type in wanted
            }
            self._load.update(hop.address for hop in ticket.route)
        if parsed.prompt.media or not isinstance(parsed.voice, str | None):
            self._decoding.submit(partial(self._open, ticket, parsed))
        else:
            self._open(ticket, parsed)

    def _route(
        self, stages: list[StageConfig], wanted: list[str], sampling: list[SamplingParams]
    ) -> list[Hop]:
        route = []
        by_process: dict[str | int, int] = {}
        for stage in stages:
            replicas = self._live_replicas(stage)
            least_loaded = min(replicas, key=lambda replica: self._load[stage.stage_id, replica])
            replica = by_process.setdefault(stage.process or stage.stage_id, least_loaded)
            to_caller = stage.final_output_type in wanted
            route.append(
                Hop(stage.stage_id, replica, stage.input, to_caller, sampling[stage.stage_id])
            )
        return route

    def _live_replicas(self, stage: StageConfig) -> list[int]:
        self._require_open()
        live = [r for r in range(stage.num_replicas) if (stage.stage_id, r) not in self._dead]
        if not live:
            raise EngineDeadError(self._dead[stage.stage_id, 0])
        return live

    def _open(self, ticket: Ticket, parsed: ParsedPrompt) -> None:
        if ticket.key not in self._tickets:
            return
        try:
            first = self._config.stages[0]
            # The thinker's own default, as it is here that a sound track is kept or not.
            hear = first.settings["cpu"].get("mm_processor_kwargs", {}).get(HEAR_VIDEOS, False)
            prompt = decode_media(parsed.prompt, first.media_io_kwargs, hear)
            voice = decode_voice(parsed.voice, first.media_io_kwargs.audio)
            opening = Open(ticket.key, ticket.route, voice, prompt)
            with self._lock:  # So that an abort, or `close`, cannot get ahead of it.
                if ticket.key in self._tickets:
                    self._host.send(ticket.route[0].address, [opening])
        except (TypeError, ValueError, OverflowError) as error:
            self._end(ticket, InputError(str(error)))
        except EngineDeadError as error:
            self._end(ticket, error)
        except Exception as error:
            self._end(ticket, EngineGenerateError(f"{type(error).__name__}: {error}"))

    def on_messages(self, messages: list[Message]) -> None:
        with self._lock:
            for message in messages:
                ticket = self._tickets.get(message.request_id)
                if ticket is None:
                    continue
                if isinstance(message, Failure):
                    kind = InputError if message.bad_input else EngineGenerateError
                    self._end(ticket, kind(message.message))
                elif isinstance(message, Numbered):
                    self._deliver(ticket, message)

    def _deliver(self, ticket: Ticket, message: Numbered) -> None:
        try:
            ticket.deliver(message.stage_id, message.chunk, message.usage)
        except Exception as error:
            cause = f"stage {message.stage_id} sent a chunk that cannot be read: {error!r}"
            self._end(ticket, EngineGenerateError(cause))
        if not ticket.unfinished:
            self._end(ticket)

    def on_death(self, addresses: list[Address], cause: str) -> None:
        with self._lock:
            if self.closed:
                return
            self._dead |= dict.fromkeys(addresses, cause)
            for ticket in list(self._tickets.values()):
                owing = self._config.stages_for(list(ticket.unfinished.values()))
                needed = {stage.stage_id for stage in owing}
                if any(h.address in addresses and h.stage_id in needed for h in ticket.route):
                    self._end(ticket, EngineDeadError(cause))

    def abort(self, tickets: Collection[Ticket]) -> None:
        with self._lock:
            for ticket in tickets:
                self._end(ticket)

    def abort_ids(self, request_ids: Collection[str]) -> None:
        with self._lock:
            self.abort([t for t in self._tickets.values() if t.request_id in request_ids])

    def _end(self, ticket: Ticket, error: Exception | None = None) -> None:
        with self._lock:
            if self._tickets.pop(ticket.key, None) is None:
                return
            self._load.subtract(hop.address for hop in ticket.route)
            if error is not None:
                ticket.error = type(error)(f"prompt {ticket.index}: {error}")
            try:
                if error is None:
                    for stage_id in list(ticket.unfinished):
                        ticket.deliver(stage_id, Chunk(ticket.key, finish_reason="abort"), {})
                self._stop_unfinished_stages(ticket)
                if self._on_end:
                    self._on_end(ticket)
            finally:
                ticket.sink(ticket, None)

    def _stop_unfinished_stages(self, ticket: Ticket) -> None:
        """Also after a normal end, as a stage may finish before the one that feeds it."""
        for hop in ticket.route:
            if (
                not self.closed
                and hop.stage_id not in ticket.usage
                and hop.address not in self._dead
            ):
                with suppress(EngineDeadError):
                    self._host.send(hop.address, [Abort(ticket.key)])

    def check_health(self) -> None:
        for plan in self._plans:
            self._live_replicas(plan.stages[0])

    def status(self) -> dict[str, Any]:
        self._require_open()
        states = self._host.status()
        stages: dict[int, dict[str, Any]] = {}
        for plan in self._plans:
            for stage in plan.stages:
                state = states[stage.stage_id, plan.replica]
                entry = stages.setdefault(
                    stage.stage_id,
                    {"stage_id": stage.stage_id, "name": stage.name}
                    | {"bytes_inline": 0, "bytes_shared": 0, "replicas": []},
                )
                entry["bytes_inline"] += state["bytes_inline"]
                entry["bytes_shared"] += state["bytes_shared"]
                entry["replicas"].append(
                    {key: state[key] for key in ("pid", "node_id", "running", "waiting")}
                    | {"device": plan.device_of(stage), "restarts": 0}
                )
        return {"stages": [stages[stage_id] for stage_id in sorted(stages)]}

    def voices(self) -> list[str]:
        states = self._host.status().values()
        return list(dict.fromkeys(name for state in states for name in state["voices"]))

    def profile(self, start: bool, stage_ids: list[int]) -> dict[Address, bytes]:
        self._require_open()
        return self._host.profile(start, stage_ids)

    def _require_open(self) -> None:
        if self.closed:
            raise EngineDeadError("the engine is closed")

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            for ticket in list(self._tickets.values()):
                self._end(ticket, EngineDeadError("the engine was closed"))
        self._host.close()


def _seeded(sampling: list[SamplingParams]) -> list[SamplingParams]:
    """Give every stage a seed. A greedy request has a fixed one, so its speech repeats too."""
    seed = sampling[0].seed
    if seed is None:
        seed = secrets.randbits(63) if sampling[0].temperature else 0
    seeds = [seed, *(derive_seed(seed, "stage", stage) for stage in range(1, len(sampling)))]
    return [
        params if params.seed is not None else params.model_copy(update={"seed": own})
        for params, own in zip(sampling, seeds, strict=True)
    ]
