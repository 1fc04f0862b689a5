"""Float32 layers, read from weights. Activations have their channels last."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from omni_runtime.engine.loading.weights import Weights
from omni_runtime.engine.model.linear import Linear

from ...parts import read_normed

Layer = Callable[[torch.Tensor], torch.Tensor]


class Convolution:
    """Over `[..., time, channels]`, unpadded, as one matmul."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        self._kernel = weight.shape[2]
        self._linear = Linear(weight.transpose(1, 2).flatten(1), bias)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        length = frames.shape[-2] - self._kernel + 1
        shifted = [frames.narrow(-2, shift, length) for shift in range(self._kernel)]
        return self._linear(torch.cat(shifted, -1))

    def causal(
        self, frames: torch.Tensor, history: torch.Tensor, lengths: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`history` holds the inputs before `frames`, and is moved on to their end.

        In a padded batch, that end is at `lengths`, which has as many axes as `frames`.
        """
        joined = torch.cat([history, frames], -2)
        if lengths is None:
            history.copy_(joined[..., 1 - self._kernel :, :])
        else:
            last = lengths + torch.arange(self._kernel - 1, device=lengths.device)[:, None]
            history.copy_(joined.take_along_dim(last, -2))
        return self(joined)


@dataclass(frozen=True)
class Reader:
    weights: Weights
    device: torch.device
    prefix: str = ""

    def at(self, name: str) -> "Reader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(self.prefix + name, shape, torch.float32, self.device)

    def normed(self, *shape: int) -> torch.Tensor:
        return read_normed(self.weights, self.prefix, shape, self.device)

    def weight_and_bias(self, name: str, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.tensor(f"{name}.weight", *shape), self.tensor(f"{name}.bias", shape[0])

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return Linear(*self.weight_and_bias(name, outputs, inputs))

    def fused(self, names: list[str], outputs: int, inputs: int) -> Linear:
        parts = [self.weight_and_bias(name, outputs, inputs) for name in names]
        weights, biases = zip(*parts, strict=True)
        return Linear(torch.cat(weights), torch.cat(biases))

    def convolution(self, name: str, width: int, kernel: int) -> Convolution:
        return Convolution(*self.weight_and_bias(name, width, width, kernel))

    def norm(self, name: str, width: int, eps: float = 1e-5) -> Layer:
        weight, bias = self.weight_and_bias(name, width)
        return partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
