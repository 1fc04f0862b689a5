"""Weight-normalised layers, folded into plain weights as they load."""

from collections.abc import Sequence

import torch

from omni_runtime.engine.loading.weights import Weights

DIRECTION = "parametrizations.weight.original1"
_LENGTH = "parametrizations.weight.original0"


def read_normed(
    weights: Weights, prefix: str, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    """In float32. The norm runs over every axis but the first, also for transposed convolutions."""
    direction = weights.read(prefix + DIRECTION, shape, torch.float32, device)
    norms = direction.flatten(1).norm(dim=1).view(-1, *[1] * len(shape[1:]))
    length = weights.read(prefix + _LENGTH, norms.shape, torch.float32, device)
    return direction.mul_(length / norms)
