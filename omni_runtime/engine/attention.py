"""Causal attention for one packed step, over the paged cache."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from .scheduler import Slice

# Decoding requests share a call, padded to the longest. A request that would need more
# padding than this starts a new call, so one long context does not slow all the short ones.
_MAX_PADDING_TOKENS = 192


@dataclass(frozen=True)
class _Group:
    """Neighbouring rows of the step that one kernel call serves."""

    rows: slice
    requests: int
    pages: torch.Tensor | None
    """None for the start of a prompt, whose keys are all in this step."""
    mask: torch.Tensor | None


def packing_order(slices: list[Slice]) -> list[Slice]:
    """Prompt chunks first, then single tokens from the longest context down."""
    return sorted(slices, key=lambda piece: (piece.length == 1, -piece.end))


class PagedAttention:
    """Plans a step at its first call; every layer then stores its keys and values and attends.

    `cache` is `[layers, pages, page size, 2 * kv heads, head dim]`, keys before values.
    """

    def __init__(self, cache: torch.Tensor, slices: list[Slice]) -> None:
        self.cache, self.slices = cache, slices
        self._page_size = size = cache.shape[2]
        # A masked NaN still poisons attention, so a page is cleared before its first use.
        fresh = [
            page
            for piece in slices
            for page in piece.sequence.pages[-(-piece.start // size) : -(-piece.end // size)]
        ]
        if fresh:
            cache.index_fill_(1, torch.tensor(fresh, device=cache.device), 0)

    @cached_property
    def _slots(self) -> torch.Tensor:
        size = self._page_size
        slots = [
            piece.sequence.pages[position // size] * size + position % size
            for piece in self.slices
            for position in range(piece.start, piece.end)
        ]
        return torch.tensor(slots, device=self.cache.device)

    @cached_property
    def _groups(self) -> list[_Group]:
        groups, row = [], 0
        for members in _split_into_calls(self.slices):
            count = sum(piece.length for piece in members)
            groups.append(self._plan(members, slice(row, row + count)))
            row += count
        return groups

    def _plan(self, members: list[Slice], rows: slice) -> _Group:
        first, device = members[0], self.cache.device
        if first.start == 0 and first.length > 1:
            return _Group(rows, 1, None, None)
        width = -(-first.end // self._page_size)
        table: list[int] = []
        for piece in members:
            used = piece.sequence.pages[: -(-piece.end // self._page_size)]
            table += used + used[:1] * (width - len(used))
        positions = torch.tensor(
            [range(piece.start, piece.end) for piece in members], device=device
        )
        future = torch.arange(width * self._page_size, device=device) > positions[:, None, :, None]
        mask = torch.zeros_like(future, dtype=self.cache.dtype).masked_fill_(future, -torch.inf)
        return _Group(rows, len(members), torch.tensor(table, device=device), mask)

    def __call__(self, layer: int, queries: torch.Tensor, new_kv: torch.Tensor) -> torch.Tensor:
        """Queries are `[tokens, heads, dim]`. Returns `[tokens, heads * dim]`."""
        pages = self.cache[layer]
        pages.flatten(0, 1).index_copy_(0, self._slots, new_kv)
        results = [self._attend(group, pages, queries, new_kv) for group in self._groups]
        return results[0] if len(results) == 1 else torch.cat(results)

    @staticmethod
    def _attend(
        group: _Group, pages: torch.Tensor, queries: torch.Tensor, new_kv: torch.Tensor
    ) -> torch.Tensor:
        queries = queries[group.rows]
        tokens, _, head_dim = queries.shape
        kv = new_kv[group.rows] if group.pages is None else pages.index_select(0, group.pages)
        kv = kv.view(group.requests, -1, new_kv.shape[1], head_dim)
        keys, values = kv.transpose(1, 2).chunk(2, 1)
        if tokens == group.requests:
            # The heads that share a key head pose as its query positions: each key is read once.
            stacked = queries.view(tokens, keys.shape[1], -1, head_dim)
            result = F.scaled_dot_product_attention(stacked, keys, values, group.mask)
            return result.reshape(tokens, -1)
        if group.mask is not None and queries.is_cuda:
            # With both a mask and shared heads, older torch takes a kernel that needs gigabytes.
            repeats = queries.shape[1] // keys.shape[1]
            keys, values = keys.repeat_interleave(repeats, 1), values.repeat_interleave(repeats, 1)
        result = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys,
            values,
            group.mask,
            is_causal=group.mask is None,
            enable_gqa=True,
        )
        return result[0].transpose(0, 1).reshape(tokens, -1)


def _split_into_calls(slices: list[Slice]) -> list[list[Slice]]:
    calls: list[list[Slice]] = []
    for piece in slices:
        leader = calls[-1][0] if calls else None
        if (
            leader is not None
            and leader.length == piece.length == 1
            and 0 <= leader.end - piece.end <= _MAX_PADDING_TOKENS
        ):
            calls[-1].append(piece)
        else:
            calls.append([piece])
    return calls
