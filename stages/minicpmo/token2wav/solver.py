"""The flow's decoder: a diffusion transformer, and the Euler steps that take noise to a mel."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from .files import DiTConfig, SolverConfig
from .flow_encoder import kept_after_trim
from .layers import Reader, sinusoid_angles

MELS = 80
_BRANCHES = 2  # With the conditions, and without them.
_TIME_FEATURES = 256


@dataclass
class SolverState:
    """What a stream's later frames need of its earlier ones, at every step and block."""

    history: torch.Tensor
    """`[steps, blocks, convolutions, branches, 2 frames, width]`."""
    cache: torch.Tensor
    """`[steps, blocks, keys and values, branches, heads, slots, head size]`."""
    order: list[int] = field(default_factory=list)
    """The slots in use, which are the first ones, as the makers list them: newest chunk first."""

    def trim(self, prompt_frames: int) -> None:
        """The blocks see no positions, so what is kept can move into any slot that is freed."""
        kept = kept_after_trim(self.order, prompt_frames)
        outside = [slot for slot in kept if slot >= len(kept)]
        moves = dict(zip(outside, sorted(set(range(len(kept))) - set(kept)), strict=True))
        if moves:
            self.cache[..., list(moves.values()), :] = self.cache[..., outside, :]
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
    def __init__(self, read: Reader, config: DiTConfig, times: torch.Tensor) -> None:
        width, self._heads = config.hidden_size, config.num_heads
        inner, mlp_width = config.num_heads * config.head_dim, int(width * config.mlp_ratio)
        self._modulations = _modulations(read, times, 9).unflatten(1, (3, 3))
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
        step: int,
        history: torch.Tensor,
        caches: list[tuple[int, torch.Tensor | None]],
        lengths: torch.Tensor | None,
    ) -> None:
        """Update `[requests, branches, frames, width]` in place.

        Padding at the end reaches no real frame: the convolutions are causal, and each request
        attends alone. `caches` has its frame count, and its cache with room for them at the end.
        """
        attention, mlp, conv = self._modulations[step]
        qkv = self._qkv(_modulated(x, attention)).unflatten(3, (3, self._heads, -1))
        queries, keys, values = qkv.permute(3, 0, 1, 4, 2, 5)
        queries, new = self._query_norm(queries), torch.stack([self._key_norm(keys), values], 1)
        attended = torch.zeros_like(qkv[:, :, :, 0])
        for index, (frames, cache) in enumerate(caches):
            if cache is None:
                cache = new[index, ..., :frames, :]
            else:
                cache[..., -frames:, :] = new[index, ..., :frames, :]
            result = F.scaled_dot_product_attention(
                queries[index, :, :, :frames], cache[0], cache[1]
            )
            attended[index, :, :frames] = result.transpose(1, 2)
        x.addcmul_(self._output(attended.flatten(3)), attention[2])
        inner = self._first_conv.causal(_modulated(x, conv), history[:, 0], lengths)
        inner = self._second_conv.causal(F.mish(self._conv_norm(inner)), history[:, 1], lengths)
        x.addcmul_(inner, conv[2])
        x.addcmul_(self._down(F.gelu(self._up(_modulated(x, mlp)), approximate="tanh")), mlp[2])


class Solver:
    def __init__(self, read: Reader, config: SolverConfig, num_steps: int) -> None:
        self._config, self._guidance = config.estimator, config.inference_cfg_rate
        self._device, width = read.device, self._config.hidden_size
        moments = 1 - torch.cos(torch.linspace(0, math.pi / 2, num_steps + 1))
        self._strides = moments.diff().tolist()
        # The times never change, so their layers run once, here, and are not kept.
        angles = sinusoid_angles(1000 * moments[:-1].to(read.device), _TIME_FEATURES // 2)
        times = torch.cat([angles.cos(), angles.sin()], 1)
        times = F.silu(read.linear("t_embedder.mlp.0", width, _TIME_FEATURES)(times))
        times = F.silu(read.linear("t_embedder.mlp.2", width, width)(times))
        self._input = read.linear("in_proj", width, 4 * MELS)
        self._blocks = [
            _Block(read.at(f"blocks.{index}"), self._config, times)
            for index in range(self._config.depth)
        ]
        self._final_modulations = _modulations(read.at("final_layer"), times, 2)
        self._output = read.linear("final_layer.linear", MELS, width)

    def cache_shape(self, slots: int) -> torch.Size:
        heads, size = self._config.num_heads, self._config.head_dim
        return torch.Size((len(self._strides), len(self._blocks), 2, _BRANCHES, heads, slots, size))

    def empty_state(self, slots: int) -> SolverState:
        shape = (len(self._strides), len(self._blocks), 2, _BRANCHES, 2, self._config.hidden_size)
        history = torch.zeros(shape, device=self._device)
        return SolverState(history, history.new_empty(self.cache_shape(slots)))

    def __call__(self, solves: list[Solve]) -> list[torch.Tensor]:
        """Each request's mel."""
        lengths, ragged = [len(solve.mu) for solve in solves], None
        if len(set(lengths)) > 1:
            ragged = torch.tensor(lengths, device=self._device).view(-1, 1, 1, 1)
        inputs = torch.zeros(len(solves), _BRANCHES, max(lengths), 4 * MELS, device=self._device)
        for rows, solve, frames in zip(inputs, solves, lengths, strict=True):
            rows[:, :frames, :MELS] = solve.noise
            conditions = [solve.mu, solve.speaker.expand(frames, -1), solve.known_mel]
            rows[0, :frames, MELS:] = torch.cat(conditions, 1)
        history = torch.stack([(solve.state or self.empty_state(0)).history for solve in solves], 2)
        caches = [_with_room(solve.state, len(solve.mu)) for solve in solves]
        for step, stride in enumerate(self._strides):
            x = self._input(inputs)
            for index, block in enumerate(self._blocks):
                own = [None if cache is None else cache[step, index] for cache in caches]
                block(x, step, history[step, index], list(zip(lengths, own, strict=True)), ragged)
            guided, free = self._output(_modulated(x, self._final_modulations[step])).chunk(2, 1)
            inputs[..., :MELS] += stride * ((1 + self._guidance) * guided - self._guidance * free)
        for index, solve in enumerate(solves):
            if solve.state:
                solve.state.history.copy_(history[:, :, index])
        return [rows[0, :frames, :MELS] for rows, frames in zip(inputs, lengths, strict=True)]


def _with_room(state: SolverState | None, frames: int) -> torch.Tensor | None:
    if state is None:
        return None
    state.order[:0] = range(len(state.order), len(state.order) + frames)
    return state.cache.narrow(5, 0, len(state.order))


def _modulations(read: Reader, times: torch.Tensor, count: int) -> torch.Tensor:
    """`[steps, count, width]`: runs of a shift, a scale (with its 1 added) and a gate."""
    width = times.shape[1]
    weight, bias = read.weight_and_bias("adaLN_modulation.1", count * width, width)
    values = F.linear(times, weight, bias).unflatten(1, (count, width))
    values[:, 1::3] += 1
    return values


def _modulated(x: torch.Tensor, modulation: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], modulation[1], modulation[0], 1e-6)
