"""The stages and edges of `status()`."""

from typing import Any

from ..wire.messages import CALLER, Address
from ..worker.stage_loop import TOTALS
from .replicas import Replica


def describe(replicas: list[Replica], states: dict[Address, dict[str, Any]]) -> dict[str, Any]:
    stages: dict[int, dict[str, Any]] = {}
    edges = []
    for replica in replicas:
        plan = replica.plan
        for stage in plan.stages:
            state = states[stage.stage_id, plan.replica]
            entry = stages.setdefault(
                stage.stage_id,
                {"stage_id": stage.stage_id, "name": stage.name}
                | {"bytes_inline": 0, "bytes_shared": 0, "replicas": []},
            )
            entry["replicas"].append(
                {key: state[key] for key in ("pid", "running", "waiting", *TOTALS)}
                | ({} if replica.is_up else {"running": 0, "waiting": 0})
                | {"node_id": replica.node_id, "device": state["device"]}
                | {"state": replica.state, "restarts": replica.restarts}
            )
            for to, sent in sorted(state["edges"].items()):
                if to != CALLER and to[0] < stage.stage_id:  # Only acknowledgements go that way.
                    continue
                entry["bytes_inline"] += sent["bytes_inline"]
                entry["bytes_shared"] += sent["bytes_shared"]
                to_stage, to_replica = (None, None) if to == CALLER else to
                ends = {"from_stage": stage.stage_id, "from_replica": plan.replica}
                edges.append(ends | {"to_stage": to_stage, "to_replica": to_replica} | sent)
    return {"stages": [stages[stage_id] for stage_id in sorted(stages)], "edges": edges}
