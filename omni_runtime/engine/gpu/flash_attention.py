"""Paged FlashAttention, which reads the cache in place: one kernel for all of a step's requests."""

import inspect
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F

from ..batch import Slice
from ..model.attention import PagedAttention, clear_new_pages, page_table, slots_of, store_kv
from ..model.decoder import BaseDecoder
from ..transfer import upload
from . import fast_paths

logger = logging.getLogger(__name__)

FLASH_PAGE_SIZE = 256  # The kernel takes only multiples of this.
_PAGING_ARGUMENTS = {"block_table", "seqused_k", "enable_gqa", "window_size", "num_splits"}

Kernel = Callable[..., Any]


@dataclass
class FlashAttention:
    """Its index tensors, apart from `slots`, are int32."""

    kernel: Kernel
    cache: torch.Tensor
    slots: torch.Tensor
    query_starts: torch.Tensor
    """For each request its first row, and then the number of rows."""
    lengths: torch.Tensor
    table: torch.Tensor
    max_queries: int

    @classmethod
    def of(cls, kernel: Kernel, cache: torch.Tensor, slices: list[Slice]) -> "FlashAttention":
        clear_new_pages(cache, slices)
        size, as_int32 = cache.shape[2], partial(upload, device=cache.device, dtype=torch.int32)
        return cls(
            kernel,
            cache,
            upload(slots_of(slices, size), cache.device),
            as_int32(list(itertools.accumulate((piece.length for piece in slices), initial=0))),
            as_int32([piece.end for piece in slices]),
            as_int32(page_table(slices)),
            max(piece.length for piece in slices),
        )

    @cached_property
    def _key_starts(self) -> torch.Tensor:
        return F.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))

    def __call__(self, layer: int, queries: torch.Tensor, new_kv: torch.Tensor) -> torch.Tensor:
        pages = self.cache[layer]
        store_kv(pages, self.slots, new_kv)
        return self.kernel(
            queries,
            *pages.chunk(2, 2),
            self.query_starts,
            self._key_starts,
            self.max_queries,
            self.table.shape[1] * pages.shape[1],
            # A last token sees every key.
            window_size=(-1, -1) if self.max_queries == 1 else (-1, 0),
            enable_gqa=True,
            seqused_k=self.lengths,
            block_table=self.table,
            num_splits=1,  # With pages, split keys can leave all but the first request unwritten.
        ).flatten(1)


def find_kernel(decoder: BaseDecoder, page_size: int | None) -> Kernel | None:
    """torch's kernel, if it can serve this decoder and gives what SDPA gives."""
    if not fast_paths.apply_to(decoder.device):
        return None
    size, kernel = page_size or FLASH_PAGE_SIZE, _paged_kernel()
    if kernel is None:
        reason = f"varlen_attn of torch {torch.__version__} takes no page table"
    elif decoder.dtype.itemsize > 2:
        reason = "FlashAttention takes only bfloat16 and float16"
    elif size % FLASH_PAGE_SIZE:
        reason = f"page_size is not a multiple of {FLASH_PAGE_SIZE}"
    else:
        compare = partial(_compared, kernel, decoder, size)
        return fast_paths.checked("FlashAttention", compare, decoder.device)
    logger.info("Attention runs on SDPA, as %s", reason)
    return None


def _paged_kernel() -> Kernel | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    takes_pages = inspect.signature(varlen_attn).parameters.keys() >= _PAGING_ARGUMENTS
    return varlen_attn if takes_pages else None


def _compared(kernel: Kernel, decoder: BaseDecoder, size: int) -> Kernel:
    """On shuffled pages: a chunk across a page's edge, a prompt's start, and single tokens."""
    config, like = decoder.config, torch.empty(0, dtype=decoder.dtype, device=decoder.device)
    spans = [(size - 9, size + 12, [4, 1]), (0, 7, [3]), (size + 5, size + 6, [5, 0]), (2, 3, [2])]
    slices = [Slice(*span) for span in spans]
    heads, kv_heads = config.num_heads, 2 * config.num_kv_heads
    cache = fast_paths.random_like((1, 6, size, kv_heads, config.head_dim), like, 0)
    for step in (slices, slices[2:]):
        shape = (sum(piece.length for piece in step), heads + kv_heads, config.head_dim)
        queries, new_kv = fast_paths.random_like(shape, like, 1).split([heads, kv_heads], 1)
        fast_paths.require_close(
            FlashAttention.of(kernel, cache.clone(), step)(0, queries, new_kv),
            PagedAttention(cache.clone(), step)(0, queries, new_kv),
        )
    return kernel
