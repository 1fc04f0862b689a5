"""Token2Wav's two random inputs, from one request's seed."""

import torch

from omni_runtime.stage import derive_seed

from .networks.hift import HARMONICS
from .networks.solver import MELS


class Noise:
    def __init__(self, seed: int | None, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(derive_seed(seed, "noise"))

    def for_flow(self, frames: int) -> torch.Tensor:
        return self._draw(frames, MELS)

    def for_source(self, samples: int) -> torch.Tensor:
        return self._draw(samples, HARMONICS)

    def _draw(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)
