"""Memory for packed weights, on huge pages where the system has them.

A decoding step reads every weight once. On 4 KiB pages, a fifth of it went to finding them.
"""

import mmap
from contextlib import suppress

import torch

_SLAB_BYTES = 2**26  # Its end stays untouched, and so takes no memory.
_CACHE_LINE = 64


class Arena:
    """A slab is given back when the arena and all the tensors in it are gone."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The copy is contiguous."""
        size = tensor.nbytes
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Not Linux, or one without huge pages.
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        own, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)
