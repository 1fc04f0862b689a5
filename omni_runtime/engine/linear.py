"""A projection whose weight is laid out for the device's fastest matmul."""

import os
import platform

import torch
import torch.nn.functional as F

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# oneDNN and torch each keep a kernel for every count of rows, 1,024 by default. Over a long job
# that adds 250 MB, while making one again takes about a millisecond.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "256")


class Linear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        # A plain CPU matmul repacks the weight on every call, which at 4 to 32 rows
        # costs more than the product itself.
        self._packed = _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight
        )
        self._bias = bias

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise.default(
                rows, self._weight, self._bias, "none", [], ""
            )
        return F.linear(rows, self._weight, self._bias)
