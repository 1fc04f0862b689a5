"""The flow's decoder: a diffusion transformer, and the Euler steps that take noise to a mel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from omni_runtime.engine.transfer import upload

from ...parts import sinusoid_angles
from ..files import DiTConfig, SolverConfig
from .flow_encoder import kept_after_trim
from .layers import Reader

MELS = 80
BRANCHES = 2  # With the conditions, and without them.
_TIME_FEATURES = 256

Attend = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a block's index, its queries `[requests, branches, heads, frames, head size]`, and its new
keys and values, stacked on axis 1. Returns `[requests, branches, frames, heads, head size]`."""


@dataclass
class SolverState:
    """What a stream's later frames need of its earlier ones, at every step and block."""

    history: torch.Tensor
    """`[steps, blocks, convolutions, branches, 2 frames, width]`."""
    cache: torch.Tensor
    """`[steps, blocks, keys and values, branches, heads, slots, head size]`."""
    order: list[int] = field(default_factory=list)
    """The slots in use, which are the first ones, as the makers list them: newest chunk first."""

    def with_room(self, frames: int) -> torch.Tensor:
        """Take slots for new frames. Returns the cache in use, which ends with them."""
        self.order[:0] = range(len(self.order), len(self.order) + frames)
        return self.cache.narrow(5, 0, len(self.order))

    def trim(self, prompt_frames: int) -> None:
        """The blocks see no positions, so what is kept can move into any slot that is freed."""
        kept = kept_after_trim(self.order, prompt_frames)
        outside = [slot for slot in kept if slot >= len(kept)]
        moves = dict(zip(outside, sorted(set(range(len(kept))) - set(kept)), strict=True))
        if moves:
            sources, targets = upload([outside, list(moves.values())], self.cache.device)
            self.cache.index_copy_(5, targets, self.cache.index_select(5, sources))
        self.order = [moves.get(slot, slot) for slot in kept]


@dataclass(frozen=True)
class Solve:
    """One request's new frames. All tensors but `speaker` are `[frames, 80]`."""

    noise: torch.Tensor
    mu: torch.Tensor
    speaker: torch.Tensor
    known_mel: torch.Tensor
    state: SolverState | None
    """None if no frames came before and none will follow."""


class _Block:
    def __init__(self, read: Reader, config: DiTConfig) -> None:
        width, self._heads = config.hidden_size, config.num_heads
        inner, mlp_width = config.num_heads * config.head_dim, int(width * config.mlp_ratio)
        self._qkv = read.at("attn").fused(["to_q", "to_k", "to_v"], inner, width)
        self._query_norm = read.norm("attn.q_norm", config.head_dim)
        self._key_norm = read.norm("attn.k_norm", config.head_dim)
        self._output = read.linear("attn.proj", width, inner)
        self._first_conv = read.convolution("conv.block.1", width, 3)
        self._conv_norm = read.norm("conv.block.3", width)
        self._second_conv = read.convolution("conv.block.6", width, 3)
        self._up = read.linear("mlp.fc1", mlp_width, width)
        self._down = read.linear("mlp.fc2", width, mlp_width)

    def __call__(
        self,
        x: torch.Tensor,
        modulations: torch.Tensor,
        history: torch.Tensor,
        attend: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        lengths: torch.Tensor | None,
    ) -> None:
        """Update `[requests, branches, frames, width]` in place.

        Padding at the end reaches no real frame, as the convolutions are causal.
        """
        attention, mlp, conv = modulations.chunk(3)
        qkv = self._qkv(_modulated(x, attention)).unflatten(3, (3, self._heads, -1))
        queries, keys, values = qkv.permute(3, 0, 1, 4, 2, 5)
        queries, new = self._query_norm(queries), torch.stack([self._key_norm(keys), values], 1)
        x.addcmul_(self._output(attend(queries, new).flatten(3)), attention[2])
        inner = self._first_conv.causal(_modulated(x, conv), history[:, 0], lengths)
        inner = self._second_conv.causal(F.mish(self._conv_norm(inner)), history[:, 1], lengths)
        x.addcmul_(inner, conv[2])
        x.addcmul_(self._down(F.gelu(self._up(_modulated(x, mlp)), approximate="tanh")), mlp[2])


class Solver:
    def __init__(self, read: Reader, config: SolverConfig, num_steps: int) -> None:
        self._config, self._guidance = config.estimator, config.inference_cfg_rate
        self._device, width = read.device, self._config.hidden_size
        moments = 1 - torch.cos(torch.linspace(0, math.pi / 2, num_steps + 1))
        self.strides = moments.diff().tolist()
        # The times never change, so their layers run once, here, and are not kept.
        angles = sinusoid_angles(1000 * moments[:-1].to(read.device), _TIME_FEATURES // 2)
        times = torch.cat([angles.cos(), angles.sin()], 1)
        times = F.silu(read.linear("t_embedder.mlp.0", width, _TIME_FEATURES)(times))
        times = F.silu(read.linear("t_embedder.mlp.2", width, width)(times))
        self._input = read.linear("in_proj", width, 4 * MELS)
        blocks = [read.at(f"blocks.{index}") for index in range(self._config.depth)]
        self._blocks = [_Block(block, self._config) for block in blocks]
        final = _modulations(read.at("final_layer"), times, 2)
        # For each step: nine rows for each block, then the final layer's two.
        self.modulations = torch.cat([*(_modulations(b, times, 9) for b in blocks), final], 1)
        self._output = read.linear("final_layer.linear", MELS, width)

    def cache_shape(self, slots: int) -> torch.Size:
        heads, size = self._config.num_heads, self._config.head_dim
        return torch.Size((len(self.strides), len(self._blocks), 2, BRANCHES, heads, slots, size))

    def empty_state(self, slots: int) -> SolverState:
        shape = (len(self.strides), len(self._blocks), 2, BRANCHES, 2, self._config.hidden_size)
        history = torch.zeros(shape, device=self._device)
        return SolverState(history, history.new_empty(self.cache_shape(slots)))

    def __call__(self, solves: list[Solve]) -> list[torch.Tensor]:
        """Each request's mel."""
        lengths, ragged = [len(solve.mu) for solve in solves], None
        if len(set(lengths)) > 1:
            ragged = upload(lengths, self._device).view(-1, 1, 1, 1)
        inputs = torch.zeros(len(solves), BRANCHES, max(lengths), 4 * MELS, device=self._device)
        write_inputs(inputs, solves)
        history = torch.stack([(solve.state or self.empty_state(0)).history for solve in solves], 2)
        caches = [s.state.with_room(len(s.mu)) if s.state else None for s in solves]
        for step, stride in enumerate(self.strides):
            attend = partial(_attend_each, lengths, [c if c is None else c[step] for c in caches])
            velocity = self.velocity(inputs, self.modulations[step], history[step], attend, ragged)
            inputs[..., :MELS] += stride * velocity
        for index, solve in enumerate(solves):
            if solve.state:
                solve.state.history.copy_(history[:, :, index])
        return [rows[0, :frames, :MELS] for rows, frames in zip(inputs, lengths, strict=True)]

    def velocity(
        self,
        inputs: torch.Tensor,
        modulations: torch.Tensor,
        history: torch.Tensor,
        attend: Attend,
        lengths: torch.Tensor | None,
    ) -> torch.Tensor:
        """At the step that `modulations` and `history` are of: `[requests, 1, frames, 80]`."""
        x, (*of_blocks, final) = self._input(inputs), modulations.split(9)
        for index, block in enumerate(self._blocks):
            block(x, of_blocks[index], history[index], partial(attend, index), lengths)
        guided, free = self._output(_modulated(x, final)).chunk(2, 1)
        return (1 + self._guidance) * guided - self._guidance * free


def write_inputs(inputs: torch.Tensor, solves: list[Solve]) -> None:
    """Into the first rows of `[requests, branches, frames, 320]`, which holds zeros."""
    for rows, solve in zip(inputs, solves, strict=False):
        frames = len(solve.mu)
        rows[:, :frames, :MELS] = solve.noise
        conditions = [solve.mu, solve.speaker.expand(frames, -1), solve.known_mel]
        rows[0, :frames, MELS:] = torch.cat(conditions, 1)


def _attend_each(
    lengths: list[int],
    caches: list[torch.Tensor | None],
    block: int,
    queries: torch.Tensor,
    new: torch.Tensor,
) -> torch.Tensor:
    """Each request alone, over its own cache, which has room for its new frames at the end."""
    attended = queries.new_zeros(queries.transpose(2, 3).shape)
    for index, (frames, cache) in enumerate(zip(lengths, caches, strict=True)):
        seen = new[index, ..., :frames, :]
        if cache is not None:
            cache[block, ..., -frames:, :], seen = seen, cache[block]
        result = F.scaled_dot_product_attention(queries[index, :, :, :frames], seen[0], seen[1])
        attended[index, :, :frames] = result.transpose(1, 2)
    return attended


def _modulations(read: Reader, times: torch.Tensor, count: int) -> torch.Tensor:
    """`[steps, count, width]`: runs of a shift, a scale (with its 1 added) and a gate."""
    width = times.shape[1]
    weight, bias = read.weight_and_bias("adaLN_modulation.1", count * width, width)
    values = F.linear(times, weight, bias).unflatten(1, (count, width))
    values[:, 1::3] += 1
    return values


def _modulated(x: torch.Tensor, modulation: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], modulation[1], modulation[0], 1e-6)
