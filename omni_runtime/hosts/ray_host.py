"""One Ray actor for each process of the plan."""

import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from ..deploy.placement import WorkerPlan
from ..deploy.schema import DeployConfig
from ..errors import ConfigError, EngineDeadError
from . import envelope
from .base import Host, Listener, StartClock, addresses_of
from .messages import Address, Message
from .ray_actor import CONCURRENCY_GROUPS, StageActor, make_parcel, send_to_actor
from .ray_gpus import actor_options
from .ray_start import ray_session

_ANSWER_TIMEOUT_S = 10
_READER_EXIT_TIMEOUT_S = 10


class RayHost(Host):
    def __init__(self, address: str | None) -> None:
        self._cleanup = ExitStack()
        self._cleanup.enter_context(ray_session(address))
        self._actors: list[tuple[WorkerPlan, Any]] = []
        self._by_address: dict[Address, Any] = {}
        self._readers: list[threading.Thread] = []
        self._last_status: dict[Address, dict[str, Any]] = {}

    def count_gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def start(
        self, config: DeployConfig, plans: list[WorkerPlan], listener: Listener, clock: StartClock
    ) -> None:
        self._threshold = config.pipeline.shm_threshold_bytes
        # No CPU is reserved: the core board divides them, and three stages must fit two cores.
        actor_class = ray.remote(num_cpus=0, concurrency_groups=CONCURRENCY_GROUPS)(StageActor)
        board = f"omni-runtime-cores-{uuid.uuid4().hex}"
        path = [str(Path(folder).absolute()) for folder in sys.path]
        options = actor_options(plans, self._cleanup)
        self._cleanup.callback(self._stop_actors)
        for slot, plan in enumerate(plans):
            actor = actor_class.options(**options[slot]).remote(
                plan, config.pipeline, (board, slot, len(plans)), path
            )
            self._actors.append((plan, actor))
            self._by_address |= dict.fromkeys(addresses_of(plan), actor)
        _await_start({actor.ping.remote(): plan for plan, actor in self._actors}, clock)
        loads = {actor.load.remote(self._by_address): plan for plan, actor in self._actors}
        import torch  # noqa: F401 (audio is returned as tensors; import it while the stages load)

        _await_start(loads, clock, self._download_seconds)
        self.status()
        for plan, actor in self._actors:
            reader = threading.Thread(
                target=_read, args=(plan, actor, listener), name=f"{plan.name}-reader", daemon=True
            )
            reader.start()
            self._readers.append(reader)

    def _download_seconds(self) -> float:
        calls = [actor.download_seconds.remote() for _, actor in self._actors]
        with suppress(RayError):
            answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_TIMEOUT_S)
            return max(ray.get(answered), default=0)
        return 0

    def send(self, address: Address, messages: list[Message]) -> None:
        _require_ray()
        parcel, _ = make_parcel(messages, self._threshold)
        send_to_actor(self._by_address[address], address[0], messages, parcel)

    def status(self) -> dict[Address, dict[str, Any]]:
        idle = {"running": 0, "waiting": 0}
        of_the_dead = {address: state | idle for address, state in self._last_status.items()}
        self._last_status = status = of_the_dead | self._ask_live_actors("status")
        return status

    def profile(self, start: bool, stage_ids: list[int]) -> dict[Address, bytes]:
        return self._ask_live_actors("profile", start, stage_ids)

    def _ask_live_actors(self, method: str, *args: Any) -> dict[Address, Any]:
        _require_ray()
        calls = [(plan, getattr(actor, method).remote(*args)) for plan, actor in self._actors]
        answers = {}
        for plan, call in calls:
            with suppress(RayActorError):  # Its reader reports the death.
                for stage_id, answer in ray.get(call).items():
                    answers[stage_id, plan.replica] = answer
        return answers

    def _stop_actors(self) -> None:
        if ray.is_initialized():
            for _, actor in self._actors:
                ray.kill(actor)
        for reader in self._readers:
            if reader is not threading.current_thread():
                reader.join(_READER_EXIT_TIMEOUT_S)

    def close(self) -> None:
        self._cleanup.close()


def _require_ray() -> None:
    if not ray.is_initialized():
        raise EngineDeadError("Ray has been shut down")


def _await_start(
    calls: dict[Any, WorkerPlan], clock: StartClock, downloading: Callable[[], float] = lambda: 0
) -> None:
    def still_loading() -> list[str]:
        done, _ = ray.wait(list(calls), timeout=0.1)
        for call in done:
            plan = calls.pop(call)
            try:
                ray.get(call)
            except RayTaskError as error:
                kind = ConfigError if isinstance(error.cause, ConfigError) else EngineDeadError
                raise kind(str(error.cause)) from error
            except RayError as error:
                raise EngineDeadError(f"'{plan.name}' died while starting: {error}") from error
        return [plan.name for plan in calls.values()]

    clock.wait(still_loading, downloading)


def _read(plan: WorkerPlan, actor: Any, listener: Listener) -> None:
    try:
        while True:
            _require_ray()
            for data, references in ray.get(actor.collect.remote()):
                large = ray.get(references) if references else []
                listener.on_messages(envelope.decode(data, large))
                del large, references  # Or the store would keep them until the next reply.
    except Exception as error:  # Whatever ends this thread, its requests must not wait forever.
        cause = " ".join(str(error).split())
        listener.on_death(addresses_of(plan), f"stage '{plan.name}' is gone: {cause}")
