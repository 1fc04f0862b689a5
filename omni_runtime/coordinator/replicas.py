"""The processes as the coordinator sees them: which are up, and which may take a request."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..deploy.placement import WorkerPlan

if TYPE_CHECKING:
    from .ticket import Ticket

# More than it takes to find a request that crashes a stage: two deaths in company, three alone.
_FAILED_AT_STRIKES, _STRIKES_FOR_A_FAILED_START = 8, 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 30.0
_CALM_TICKS = 60


@dataclass(eq=False)
class Replica:
    plan: WorkerPlan
    is_up: bool = False
    node_id: str = ""
    restarts: int = -1
    cause_of_death: str = ""
    strikes: int = 0
    """Deaths since it last finished a request, or was calm for a minute."""
    capacity: float = math.inf
    """How many requests it is given at a time, after it ran out of memory."""
    tickets: Counter["Ticket"] = field(default_factory=Counter)
    """Their unfinished runs here."""
    _calm_ticks: int = 0

    @property
    def state(self) -> str:
        if self.is_up:
            return "running"
        return "failed" if self.strikes >= _FAILED_AT_STRIKES else "restarting"

    @property
    def stage_ids(self) -> list[int]:
        return [stage.stage_id for stage in self.plan.stages]

    def start(self, node_id: str) -> None:
        self.is_up, self.node_id, self._calm_ticks = True, node_id, 0
        self.restarts += 1

    def die(self, cause: str, while_starting: bool) -> float:
        """Returns the pause before its next start."""
        self.is_up, self.cause_of_death = False, cause
        self.strikes += _STRIKES_FOR_A_FAILED_START if while_starting else 1
        doubled = _FIRST_PAUSE_S * 2 ** min(self.strikes - 2, 20)
        return 0.0 if self.strikes == 1 else min(doubled, _LONGEST_PAUSE_S)

    def shrink(self, batch_size: int) -> None:
        self.capacity, self._calm_ticks = max(1, batch_size // 2), 0

    def tick(self) -> None:
        self._calm_ticks += self.is_up
        if self._calm_ticks >= _CALM_TICKS:
            self.strikes, self._calm_ticks = 0, 0
            self.capacity *= 2.0

    def release(self, ticket: "Ticket") -> None:
        self.tickets[ticket] -= 1
        if not self.tickets[ticket]:
            del self.tickets[ticket]

    def _has_room_for(self, ticket: "Ticket") -> bool:
        if len(self.tickets) == (ticket in self.tickets):
            return True
        suspects = (ticket, next(iter(self.tickets)))  # One that is here is here alone.
        if any(suspect.is_suspect(self.stage_ids) for suspect in suspects):
            return False
        return ticket in self.tickets or len(self.tickets) < self.capacity


def choose(
    replicas: list[Replica], ticket: "Ticket", near: Replica | None, reserved: set[Replica]
) -> Replica | None:
    """The least loaded of one stage's replicas; of equals, one on the node of `near`.

    A suspect, which must run alone, reserves the replica that it waits for.
    """
    own = [attempt.replica for attempt in ticket.attempts.values() if attempt.replica in replicas]
    usable = [r for r in own or replicas if r.is_up and (r not in reserved or ticket in r.tickets)]
    usable.sort(key=lambda r: (len(r.tickets), near is not None and r.node_id != near.node_id))
    chosen = next((replica for replica in usable if replica._has_room_for(ticket)), None)
    waits_alone = chosen is None and ticket.is_suspect(replicas[0].stage_ids)
    if waits_alone and reserved.isdisjoint(replicas):  # The others stay in service.
        reserved.update(usable[:1])
    return chosen
