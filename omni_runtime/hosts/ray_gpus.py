"""Reserves whole cards from Ray, so that the plan decides which stages share one."""

import os
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..deploy.placement import WorkerPlan
from ..errors import ConfigError

_RESERVE_TIMEOUT_S = 10


def actor_options(plans: list[WorkerPlan], cleanup: ExitStack) -> list[dict[str, Any]]:
    """Each worker's scheduling options. `cleanup` gives the cards back.

    A fraction of a GPU alone would let Ray pack any two actors onto any card. A bundle is
    exactly one card, and the fractions then only divide it.
    """
    cards = [plan.gpu for plan in plans if plan.gpu is not None]
    if not cards:
        return [{} for _ in plans]
    count = max(cards) + 1
    group = placement_group([{"GPU": 1}] * count, strategy="PACK")
    cleanup.callback(lambda: ray.is_initialized() and remove_placement_group(group))
    if not group.wait(_RESERVE_TIMEOUT_S):
        raise ConfigError(
            f"the layout needs {count} GPU(s), but Ray has "
            f"{int(ray.available_resources().get('GPU', 0))} free; other work holds the rest"
        )
    bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
    if count > 1:
        bundles = _in_device_order(bundles)
    return [
        {}
        if plan.gpu is None
        # Rounded down to Ray's resolution, so that the shares of a card never exceed it.
        else {
            "num_gpus": (1000 // cards.count(plan.gpu)) / 1000,
            "scheduling_strategy": bundles[plan.gpu],
        }
        for plan in plans
    ]


def _in_device_order(bundles: list[Any]) -> list[Any]:
    """Ray picks each bundle's card. Ask which, so that `devices: "1"` is the second visible one."""
    probe = ray.remote(num_cpus=0, num_gpus=1)(_own_card)
    found = ray.get([probe.options(scheduling_strategy=bundle).remote() for bundle in bundles])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")

    def position(index: int) -> tuple[str, int, int, str]:
        node, card = found[index]
        return node, visible.index(card) if card in visible else 0, len(card), card

    return [bundles[index] for index in sorted(range(len(bundles)), key=position)]


def _own_card() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])
