"""Copies between the host and a GPU that wait for neither. A step then waits once, at its end.

`torch.tensor(values, device=gpu)` and indexing with a list both wait for all queued work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def upload(
    values: torch.Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`dtype` is for a list; a tensor keeps its own."""
    tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=dtype)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class Readback:
    """What one step brings to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copied: torch.cuda.Event | None = None
        self._readers: list[Callable[[], None]] = []

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Not to be read before `wait`. From a GPU, torch puts such a copy in pinned memory."""
        return tensor.clone() if tensor.is_cpu else tensor.to("cpu", non_blocking=True)

    def then(self, reader: Callable[[], None]) -> None:
        self._readers.append(reader)

    def close(self) -> None:
        """Every copy has been asked for. `wait` does not wait for work that is queued later."""
        if self._device.type != "cpu":
            self._copied = torch.cuda.current_stream(self._device).record_event()

    def wait(self) -> None:
        if self._device.type != "cpu":
            (self._copied or torch.cuda.current_stream(self._device)).synchronize()
        for reader in self._readers:
            reader()
