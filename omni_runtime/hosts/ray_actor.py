"""The Ray actor around a worker. Its methods only hand over, so they answer during a step."""

import os
import queue
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import ray

from .. import hub
from ..deploy.placement import WorkerPlan
from ..deploy.schema import PipelineKeys
from . import envelope
from .cores import CoreBoard, map_counts
from .messages import CALLER, Address, Failure, Message
from .worker import Worker

Parcel = tuple[bytes, list[Any]]
"""An envelope, and references to its large tensors in the object store."""

# `deliver` has the default group's one thread to itself, which keeps each sender's order.
CONCURRENCY_GROUPS = {"outgoing": 1, "control": 4}


def make_parcel(messages: list[Message], threshold: int) -> tuple[Parcel, int]:
    """The parcel, and how many bytes it put in the object store."""
    data, large = envelope.encode(messages, threshold)
    return (data, [ray.put(array) for array in large]), sum(array.nbytes for array in large)


def send_to_actor(actor: Any, stage_id: int, messages: list[Message], parcel: Parcel) -> None:
    request_ids = list({message.request_id for message in messages})
    # As top-level arguments, the references are resolved by Ray before the method runs.
    actor.deliver.remote(stage_id, request_ids, parcel[0], *parcel[1])


class StageActor:
    def __init__(
        self, plan: WorkerPlan, pipeline: PipelineKeys, board: tuple[str, int, int], path: list[str]
    ) -> None:
        """`board` is the core board's name, this worker's slot and the number of slots."""
        if plan.gpu is None:  # Ray leaves every card visible to an actor that asks for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for stage in plan.stages:
            os.environ.update({name: str(value) for name, value in stage.env.items()})
        sys.path += [folder for folder in path if folder not in sys.path]
        self._plan, self._pipeline = plan, pipeline
        name, slot, slots = board
        self._board_file = Path(tempfile.gettempdir()) / name
        self._board = CoreBoard(map_counts(self._board_file, slots), slot)
        self._to_caller: queue.SimpleQueue[Parcel] = queue.SimpleQueue()
        self._sent: Counter[tuple[int, str]] = Counter()

    def ping(self) -> None:
        pass

    def load(self, peers: dict[Address, Any]) -> None:
        """Called once every actor has answered `ping`, and so has mapped the board."""
        self._board_file.unlink(missing_ok=True)
        self._peers = peers
        self._worker = Worker(
            self._plan, self._board, self._send, self._pipeline.async_chunk, card="cuda:0"
        )
        self._worker.wait_until_loaded()

    def deliver(
        self, stage_id: int, request_ids: list[str], data: bytes, *large: np.ndarray
    ) -> None:
        try:
            self._worker.deliver(stage_id, envelope.decode(data, large))
        except Exception as error:  # No one waits for this call, so Ray would only log it.
            cause = f"stage {stage_id} could not read a message: {error!r}"
            self._send(stage_id, CALLER, [Failure(key, cause, False) for key in request_ids])

    def _send(self, source: int, address: Address, messages: list[Message]) -> None:
        parcel, bytes_shared = make_parcel(messages, self._pipeline.shm_threshold_bytes)
        self._sent[source, "inline"] += len(parcel[0])
        self._sent[source, "shared"] += bytes_shared
        if address == CALLER:
            self._to_caller.put(parcel)
        else:
            send_to_actor(self._peers[address], address[0], messages, parcel)

    @ray.method(concurrency_group="outgoing")
    def collect(self) -> list[Parcel]:
        """Wait for output to the caller. A caller that falls behind gets it all in one reply."""
        parcels = [self._to_caller.get()]
        return parcels + [self._to_caller.get() for _ in range(self._to_caller.qsize())]

    @ray.method(concurrency_group="control")
    def download_seconds(self) -> float:
        return hub.download_seconds()

    @ray.method(concurrency_group="control")
    def status(self) -> dict[int, dict[str, Any]]:
        return {
            stage_id: state
            | {
                "node_id": ray.get_runtime_context().get_node_id(),
                "bytes_inline": self._sent[stage_id, "inline"],
                "bytes_shared": self._sent[stage_id, "shared"],
            }
            for stage_id, state in self._worker.status().items()
        }

    @ray.method(concurrency_group="control")
    def profile(self, start: bool, stage_ids: list[int]) -> dict[int, bytes]:
        return self._worker.profile(start, stage_ids)
