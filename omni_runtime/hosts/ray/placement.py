"""Tells Ray where each worker may run, and reserves whole cards for the plan to share out."""

import os
from collections import Counter
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ...deploy.placement import WorkerPlan
from ...errors import ConfigError
from ..base import StartClock

_RESERVE_TIMEOUT_S = 10


def actor_options(
    plans: list[WorkerPlan], cleanup: ExitStack, clock: StartClock
) -> list[dict[str, Any]]:
    """Each worker's scheduling options. `cleanup` gives the cards back.

    A fraction of a GPU alone would let Ray pack any two actors onto any card. A bundle is
    exactly one card, and the fractions then only divide it.
    """
    for plan in plans:
        _require_node(plan)
    _require_resources(plans)
    bundles = _reserve_cards(plans, cleanup, clock)
    options: list[dict[str, Any]] = []
    for plan in plans:
        if plan.gpu is None:
            options.append({"resources": plan.resources, "label_selector": plan.labels})
        else:
            # Rounded down to Ray's resolution, so that the shares of a card never exceed it.
            share = (1000 // sum(other.gpu == plan.gpu for other in plans)) / 1000
            on_card = {"num_gpus": share, "scheduling_strategy": bundles[plan.gpu]}
            options.append({"resources": plan.resources, **on_card})
    return options


def beside(plan: WorkerPlan, node_id: str) -> dict[str, Any]:
    """Options that prefer this node, which has stage 0's files, unless the plan asks for more."""
    if plan.gpu is not None or plan.resources or plan.labels:
        return {}
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=True)}


def _require_node(plan: WorkerPlan) -> None:
    """Ray would wait for ever for such a node to join."""
    needs = plan.resources | ({} if plan.gpu is None else {"GPU": 1})
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if not any(
        plan.labels.items() <= node["Labels"].items()
        and all(node["Resources"].get(name, 0) >= amount for name, amount in needs.items())
        for node in nodes
    ):
        raise ConfigError(
            f"'{plan.name}' needs the resources {needs} and the labels {plan.labels}, "
            f"and none of Ray's {len(nodes)} node(s) has them all"
        )


def _require_resources(plans: list[WorkerPlan]) -> None:
    for name, needed in _total_resources(plans).items():
        if needed > (present := ray.cluster_resources().get(name, 0)) + 1e-9:
            raise ConfigError(
                f"the replicas need {needed:g} of the resource '{name}', and Ray has {present:g}"
            )


def _total_resources(plans: list[WorkerPlan]) -> Counter[str]:
    total = Counter[str]()
    for plan in plans:
        total.update(plan.resources)
    return total


def _reserve_cards(plans: list[WorkerPlan], cleanup: ExitStack, clock: StartClock) -> list[Any]:
    count = max((plan.gpu + 1 for plan in plans if plan.gpu is not None), default=0)
    if not count:
        return []
    tenants = [[plan for plan in plans if plan.gpu == card] for card in range(count)]
    needs = [{"GPU": 1, **_total_resources(on_card)} for on_card in tenants]
    labels = [{k: v for plan in on_card for k, v in plan.labels.items()} for on_card in tenants]
    selectors = {"bundle_label_selector": labels} if any(labels) else {}
    group = placement_group(needs, strategy="PACK", **selectors)
    cleanup.callback(lambda: ray.is_initialized() and remove_placement_group(group))
    is_constrained = any(plan.resources or plan.labels for plan in plans if plan.gpu is not None)
    if not group.wait(_RESERVE_TIMEOUT_S):
        free = int(ray.available_resources().get("GPU", 0))
        raise ConfigError(
            f"the layout needs {count} GPU(s), but Ray has {free} free; other work holds the rest"
            if free < count
            else f"the layout needs {count} GPU(s), and too few of Ray's {free} free ones are on "
            "nodes with the stages' resources and labels; stages with the same devices share one"
        )
    bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
    return bundles if count == 1 or is_constrained else _in_device_order(bundles, clock)


def _in_device_order(bundles: list[Any], clock: StartClock) -> list[Any]:
    """Ray picks each bundle's card. Ask which, so that `devices: "1"` is the second visible one."""
    probe = ray.remote(num_cpus=0, num_gpus=1)(_own_card)
    probes = [probe.options(scheduling_strategy=bundle).remote() for bundle in bundles]

    def unanswered() -> list[str]:  # For ever, if a card's node is lost and has no spare.
        _, pending = ray.wait(probes, num_returns=len(probes), timeout=0.1)
        return [f"a process on GPU {probes.index(each)}" for each in pending]

    clock.wait(unanswered, lambda: 0)
    found = ray.get(probes)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")

    def position(index: int) -> tuple[str, int, int, str]:
        node, card = found[index]
        return node, visible.index(card) if card in visible else 0, len(card), card

    return [bundles[index] for index in sorted(range(len(bundles)), key=position)]


def _own_card() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])
