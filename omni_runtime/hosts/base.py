"""What the coordinator needs of a host."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..deploy.placement import WorkerPlan
from ..deploy.schema import DeployConfig
from ..errors import EngineDeadError
from ..profiling.recording import Recording
from ..wire.messages import Address, Message


class Listener(Protocol):
    def on_messages(self, messages: list[Message]) -> None: ...

    def on_start(self, plan: WorkerPlan, node_id: str) -> None: ...

    def on_death(self, plan: WorkerPlan, cause: str, while_starting: bool = False) -> float:
        """Returns how many seconds to wait before starting it again."""

    def on_failed_wake(self, plan: WorkerPlan, cause: str) -> None: ...


@dataclass
class StartClock:
    """Stages load side by side, so each has the shorter of the two limits."""

    stage_init_timeout: float
    init_timeout: float
    _began: float = field(default_factory=time.monotonic)

    def wait(
        self, still_loading: Callable[[], list[str]], downloading: Callable[[], float]
    ) -> None:
        """Poll `still_loading`, which should block briefly, until it names no worker.

        `downloading` gives the seconds spent on downloads so far, which do not count.
        """
        deadline, name, limit = min(
            (
                time.monotonic() + self.stage_init_timeout,
                "stage_init_timeout",
                self.stage_init_timeout,
            ),
            (self._began + self.init_timeout, "init_timeout", self.init_timeout),
        )
        excused = 0.0
        while names := still_loading():
            if (overdue := time.monotonic() - deadline) > excused:
                excused = max(excused, downloading())
            if overdue > excused:
                raise EngineDeadError(
                    f"{', '.join(names)} did not start within {name} ({limit:g} s)"
                )


class Host(ABC):
    @abstractmethod
    def count_gpus(self) -> int: ...

    @abstractmethod
    def start(
        self, config: DeployConfig, plans: list[WorkerPlan], listener: Listener, clock: StartClock
    ) -> None:
        """Return once all are loaded that do not start late. After an error, call `close` too."""

    @abstractmethod
    def wake(self, plan: WorkerPlan) -> None:
        """Begin to load one that starts late, and return at once. The listener hears the rest."""

    @abstractmethod
    def send(self, address: Address, messages: list[Message]) -> None: ...

    @abstractmethod
    def status(self) -> dict[Address, dict[str, Any]]:
        """What each worker says of its stages, or said last."""

    @abstractmethod
    def profile(self, start: bool, stage_ids: list[int]) -> dict[Address, Recording]: ...

    @abstractmethod
    def close(self) -> None: ...


def addresses_of(plan: WorkerPlan) -> list[Address]:
    return [(stage.stage_id, plan.replica) for stage in plan.stages]
