"""Every stage on a thread of the caller's process. Chunks are handed over by reference."""

import logging
from collections.abc import Callable
from typing import Any

from ..deploy.placement import WorkerPlan
from ..deploy.schema import DeployConfig
from ..hub import download_seconds, new_agreement
from ..profiling.recording import Recording
from ..wire.messages import CALLER, Address, Message
from ..worker.cores import CoreBoard
from ..worker.process import Worker
from .base import Host, Listener, StartClock, addresses_of
from .cuda import cuda_problem

logger = logging.getLogger(__name__)


class InlineHost(Host):
    def __init__(self) -> None:
        self._workers: list[tuple[WorkerPlan, Worker]] = []
        self._by_address: dict[Address, Worker] = {}

    def count_gpus(self) -> int:
        import torch

        if (count := torch.cuda.device_count()) and (problem := cuda_problem()):
            logger.warning("The stages run on the CPU, as %s", problem)
            return 0
        return count

    def start(
        self, config: DeployConfig, plans: list[WorkerPlan], listener: Listener, clock: StartClock
    ) -> None:
        def send(address: Address, messages: list[Message]) -> tuple[int, int]:
            if address == CALLER:
                listener.on_messages(messages)
            else:
                self.send(address, messages)
            return 0, 0

        board, earlier_downloads = CoreBoard(bytearray(1), 0), download_seconds()
        agree = new_agreement()
        for plan in plans:
            async_chunk, card = config.pipeline.async_chunk, f"cuda:{plan.gpu}"
            worker = Worker(plan, board, send, async_chunk, card, agree, is_replaceable=False)
            self._workers.append((plan, worker))
            self._by_address |= dict.fromkeys(addresses_of(plan), worker)
        clock.wait(
            lambda: [p.name for p, w in self._workers if not w.wait_until_loaded(0.05)],
            lambda: download_seconds() - earlier_downloads,
        )
        for plan in plans:
            listener.on_start(plan, "local")

    def send(self, address: Address, messages: list[Message]) -> None:
        self._by_address[address].deliver(address[0], messages)

    def status(self) -> dict[Address, dict[str, Any]]:
        return self._ask_workers(Worker.status)

    def profile(self, start: bool, stage_ids: list[int]) -> dict[Address, Recording]:
        return self._ask_workers(lambda worker: worker.profile(start, stage_ids))

    def _ask_workers(self, ask: Callable[[Worker], dict[int, Any]]) -> dict[Address, Any]:
        return {
            (stage_id, plan.replica): answer
            for plan, worker in self._workers
            for stage_id, answer in ask(worker).items()
        }

    def close(self) -> None:
        for _, worker in self._workers:
            worker.stop()
