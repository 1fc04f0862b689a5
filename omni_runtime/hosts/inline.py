"""Every stage on a thread of the caller's process. Chunks are handed over by reference."""

from typing import Any

from ..deploy.placement import WorkerPlan
from ..deploy.schema import DeployConfig
from ..hub import download_seconds
from .base import Host, Listener, StartClock, addresses_of
from .cores import CoreBoard
from .messages import CALLER, Address, Message
from .worker import Worker


class InlineHost(Host):
    def __init__(self) -> None:
        self._workers: list[tuple[WorkerPlan, Worker]] = []
        self._by_address: dict[Address, Worker] = {}
        self._traced: list[int] = []

    def count_gpus(self) -> int:
        import torch

        return torch.cuda.device_count()

    def start(
        self, config: DeployConfig, plans: list[WorkerPlan], listener: Listener, clock: StartClock
    ) -> None:
        def send(_source: int, address: Address, messages: list[Message]) -> None:
            if address == CALLER:
                listener.on_messages(messages)
            else:
                self.send(address, messages)

        board, earlier_downloads = CoreBoard(bytearray(1), 0), download_seconds()
        for plan in plans:
            worker = Worker(plan, board, send, config.pipeline.async_chunk, f"cuda:{plan.gpu}")
            self._workers.append((plan, worker))
            self._by_address |= dict.fromkeys(addresses_of(plan), worker)
        clock.wait(
            lambda: [p.name for p, w in self._workers if not w.wait_until_loaded(0.05)],
            lambda: download_seconds() - earlier_downloads,
        )

    def send(self, address: Address, messages: list[Message]) -> None:
        self._by_address[address].deliver(address[0], messages)

    def status(self) -> dict[Address, dict[str, Any]]:
        fixed = {"node_id": "local", "bytes_inline": 0, "bytes_shared": 0}
        return {
            (stage_id, plan.replica): state | fixed
            for plan, worker in self._workers
            for stage_id, state in worker.status().items()
        }

    def profile(self, start: bool, stage_ids: list[int]) -> dict[Address, bytes]:
        # All stages share this process, and torch allows a process one trace.
        self._traced = self._traced or stage_ids[:1]
        if not self._traced or self._traced[0] not in stage_ids:
            return {}
        traces = self._by_address[self._traced[0], 0].profile(start, self._traced)
        if not start:
            self._traced = []
        return {(stage_id, 0): trace for stage_id, trace in traces.items()}

    def close(self) -> None:
        for _, worker in self._workers:
            worker.stop()
