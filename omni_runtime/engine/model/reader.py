"""Reads a model's layers from its weights, each in the form that its device runs fastest."""

import torch

from ..loading.weights import Weights
from ..native.arena import Arena
from .linear import Projection, decoder_projection


class LayerReader:
    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self.weights, self.dtype, self.device = weights, dtype, device
        self._arena = Arena()

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(name, shape, self.dtype, self.device)

    def projection(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Projection:
        return decoder_projection(weight, bias, self.weights.quantization, self._arena)

    def fused(self, prefix: str, rows: dict[str, int], columns: int, bias: bool) -> Projection:
        """One projection that gives the outputs of all those named in `rows`, side by side."""
        weights = [self.tensor(f"{prefix}{name}.weight", n, columns) for name, n in rows.items()]
        biases = [self.tensor(f"{prefix}{name}.bias", n) for name, n in rows.items() if bias]
        return self.projection(torch.cat(weights), torch.cat(biases) if bias else None)
