"""The stages of one process."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from typing import Any

from ..deploy.placement import WorkerPlan
from ..deploy.schema import StageConfig, import_stage
from ..errors import ConfigError, EngineDeadError
from ..stage import Stage, StageContext
from .cores import CoreBoard
from .messages import Address, Message
from .profiling import StageProfiler
from .runner import StageRunner

Send = Callable[[int, Address, list[Message]], None]
"""Takes the sending stage's id, the destination and the messages."""

_STOP_TIMEOUT_S = 30


class Worker:
    """`card` is torch's name for the plan's GPU in this process."""

    def __init__(
        self, plan: WorkerPlan, board: CoreBoard, send: Send, async_chunk: bool, card: str
    ) -> None:
        self._plan, self._board, self._send, self._card = plan, board, send, card
        self._profiler = StageProfiler()
        self._runners = {
            stage.stage_id: StageRunner(
                stage.stage_id, stage.name, board, partial(self._route, stage.stage_id), async_chunk
            )
            for stage in plan.stages
        }
        self._loading = {
            self._runners[stage.stage_id].start(partial(self._build, stage)): stage
            for stage in plan.stages
        }

    def _build(self, config: StageConfig) -> Stage:
        share = self._plan.memory_shares.get(config.stage_id)
        context = StageContext(
            model=config.model,
            device=self._card if share else "cpu",
            gpu_memory_utilization=share or 0.0,
            share_cores=partial(self._board.claim, config.max_threads),
            idle=self._board.idle,
        )
        stage_class = import_stage(config.class_path)
        settings = stage_class.Settings(**config.settings["cuda" if share else "cpu"])
        context.share_cores()
        stage = stage_class(settings, context)
        stage.context = context  # Also for a stage that does not call `super().__init__`.
        return stage

    def wait_until_loaded(self, timeout: float | None = None) -> bool:
        """Raises the cause if a stage did not start."""
        done, pending = wait(self._loading, timeout, FIRST_EXCEPTION)
        for future in done:
            if (error := future.exception()) is not None:
                start = f"stage '{self._loading[future].name}' did not start"
                if isinstance(error, ConfigError):
                    raise ConfigError(f"{start}: {error}") from error
                raise EngineDeadError(f"{start}: {type(error).__name__}: {error}") from error
        return not pending

    def _route(self, source: int, address: Address, messages: list[Message]) -> None:
        stage_id, replica = address
        if stage_id in self._runners and replica == self._plan.replica:
            self.deliver(stage_id, messages)
        else:
            self._send(source, address, messages)

    def deliver(self, stage_id: int, messages: list[Message]) -> None:
        self._runners[stage_id].deliver(messages)

    def status(self) -> dict[int, dict[str, Any]]:
        return {
            stage_id: {"pid": os.getpid(), "voices": runner._stage.voices(), **runner.counts}
            for stage_id, runner in self._runners.items()
        }

    def profile(self, start: bool, stage_ids: list[int]) -> dict[int, bytes]:
        """Start or stop tracing these stages. Stopping returns the trace, by its stage's id.

        Torch allows one trace per process, so of stages that share one, the first is traced.
        """
        for stage_id, runner in self._runners.items():
            if stage_id in stage_ids and self._profiler.stage_id in (None, stage_id):
                action = partial(self._profiler.start, stage_id) if start else self._profiler.stop
                if trace := runner.call(action).result():
                    return {stage_id: trace}
        return {}

    def stop(self) -> None:
        loaded = all(future.done() for future in self._loading)
        for runner in self._runners.values():
            runner.stop(_STOP_TIMEOUT_S if loaded else 0)
