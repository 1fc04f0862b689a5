"""Decode steps of a few fixed shapes, each captured as a CUDA graph. A step is padded to one."""

from functools import partial

import numpy as np
import torch

from ..batch import Slice
from ..model.attention import (
    Attention,
    PagedAttention,
    attend_singly,
    causal_mask,
    clear_new_pages,
    store_kv,
)
from ..model.decoder import BaseDecoder
from ..transfer import upload
from . import fast_paths
from .flash_attention import FlashAttention, Kernel

_SHORTEST_CONTEXT = 512
_CHECKED_CONTEXT = 300
# SDPA copies each row's padded context. Past this, that costs more than a graph saves.
_MAX_GATHERED_TOKENS = 65_536
# A plan has a row for each request: these two columns, its position's axes, and its pages.
_SLOT, _LAST, _AXES, _PAGES = 0, 1, slice(2, 5), 5

_Shape = tuple[int, int]
"""Requests, and pages for each."""


class DecodeGraphs:
    """Raises if a graph cannot be captured, or differs from the plain step. It uses the cache."""

    def __init__(
        self,
        decoder: BaseDecoder,
        cache: torch.Tensor,
        kernel: Kernel | None,
        max_requests: int,
        max_length: int,
    ) -> None:
        self._decoder, self._cache, self._kernel = decoder, cache, kernel
        self._page_size = size = cache.shape[2]
        widths = fast_paths.doubling(-(-_SHORTEST_CONTEXT // size), -(-max_length // size))
        # The copy is of one layer, so this bound keeps it a small part of the cache's size.
        max_gathered = min(_MAX_GATHERED_TOKENS // size, 2 * cache.shape[1])
        self._rows = cache.new_zeros(max_requests, decoder.config.hidden_size)
        self._plans = {
            (count, width): cache.new_zeros(count, _PAGES + width, dtype=torch.long)
            for count in fast_paths.doubling(1, max_requests)
            for width in widths
            if kernel or count * width <= max_gathered
        }
        with fast_paths.capturing(cache.device) as capture:
            # The largest goes first, so that the others fit in its memory.
            self._replays = {
                shape: capture(partial(self._step, self._plans[shape]))
                for shape in sorted(self._plans, key=lambda shape: -shape[0] * shape[1])
            }
        self._compare(min(max_length, _CHECKED_CONTEXT))

    def shape_for(self, slices: list[Slice]) -> _Shape | None:
        """The smallest that holds them, if each is one token."""
        if any(piece.length > 1 for piece in slices):
            return None
        pages = max(len(piece.pages) for piece in slices)
        return next((s for s in self._plans if s[0] >= len(slices) and s[1] >= pages), None)

    def run(
        self, shape: _Shape, slices: list[Slice], embedded: torch.Tensor, positions: list[list[int]]
    ) -> torch.Tensor:
        """The hidden states, which last until the next run."""
        self._load(shape, slices, embedded, positions)
        self._replays[shape]()
        return self._rows[: len(slices)]

    def _load(
        self, shape: _Shape, slices: list[Slice], embedded: torch.Tensor, positions: list[list[int]]
    ) -> None:
        count, size = len(slices), self._page_size
        plan = np.empty((shape[0], _PAGES + shape[1]), np.int64)
        plan[:count, _AXES] = positions
        for row, piece in zip(plan, slices, strict=False):
            pages = piece.pages
            row[_SLOT], row[_LAST] = pages[-1] * size + piece.start % size, piece.start
            row[_PAGES : _PAGES + len(pages)], row[_PAGES + len(pages) :] = pages, pages[0]
        # Padding repeats the last request, so it writes what that one writes and needs no page.
        plan[count:] = plan[count - 1]
        self._rows[:count] = embedded
        if count < shape[0]:
            self._rows[count : shape[0]] = embedded[-1]
        self._plans[shape].copy_(upload(torch.from_numpy(plan), self._cache.device))
        clear_new_pages(self._cache, slices)

    def _step(self, plan: torch.Tensor) -> None:
        rows = self._rows[: len(plan)]
        rows.copy_(self._decoder.forward(rows, plan[:, _AXES], self._attention(plan)))

    def _attention(self, plan: torch.Tensor) -> Attention:
        cache, slots, table = self._cache, plan[:, _SLOT].contiguous(), plan[:, _PAGES:]
        if self._kernel:
            starts = torch.arange(len(plan) + 1, dtype=torch.int32, device=plan.device)
            lengths = (plan[:, _LAST] + 1).int()
            return FlashAttention(self._kernel, cache, slots, starts, lengths, table.int(), 1)
        mask = causal_mask(plan[:, _LAST, None], table.shape[1] * self._page_size, cache.dtype)
        table = table.flatten()

        def attend(layer: int, queries: torch.Tensor, new_kv: torch.Tensor) -> torch.Tensor:
            pages = cache[layer]
            store_kv(pages, slots, new_kv)
            return attend_singly(queries, pages.index_select(0, table), mask)

        return attend

    def _compare(self, length: int) -> None:
        """Each graph, on up to three positions of one random context.

        Over many layers, two right kernels drift far apart in bfloat16. So a replay is compared
        with the same kernels launched one by one, and its attention with the plain one for a layer.
        """
        cache, size, config = self._cache, self._page_size, self._decoder.config
        pages = list(reversed(range(-(-length // size))))
        ends = sorted({length, -(-length // 2), min(2, length)}, reverse=True)
        context = fast_paths.random_like((len(pages), *cache.shape[2:]), cache, 0)
        embedded = fast_paths.random_like((len(ends), config.hidden_size), cache, 1)
        heads = [config.num_heads, 2 * config.num_kv_heads]
        qkv = fast_paths.random_like((len(ends), sum(heads), config.head_dim), cache, 2)
        for shape, plan in self._plans.items():
            slices = [Slice(end - 1, end, pages[: -(-end // size)]) for end in ends[: len(plan)]]
            count, hidden, attended = len(slices), [], []
            for step in (self._replays[shape], partial(self._step, plan)):
                cache[:, : len(context)] = context
                self._load(shape, slices, embedded[:count], [[p.start] for p in slices])
                step()
                hidden.append(self._rows[:count].clone())
            fast_paths.require_close(*hidden)
            padded = qkv[torch.arange(len(plan), device=plan.device).clamp_(max=count - 1)]
            plain = PagedAttention(cache, slices)
            for attention, rows in ((self._attention(plan), padded), (plain, qkv[:count])):
                cache[0, : len(context)] = context
                attended.append(attention(0, *rows.split(heads, 1))[:count])
            fast_paths.require_close(*attended)
