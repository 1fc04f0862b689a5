"""The solver's Euler step in a few fixed shapes, each captured as a CUDA graph.

A graph reads fixed addresses, so the streams' keys and values of one step at a time are copied to
a staging buffer. There the new frames come first: the blocks see no positions.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from omni_runtime.engine.gpu import fast_paths
from omni_runtime.engine.transfer import upload

from .solver import BRANCHES, MELS, Solve, Solver, write_inputs

_SLOTS_APART = 256
_CHECKED_EARLIER_FRAMES = (12, 5)

_Shape = tuple[int, int]
"""Streams, and slots for each."""


@dataclass(frozen=True)
class _Buffers:
    """One shape's tensors. All but `mask` share their memory with the other shapes'."""

    inputs: torch.Tensor
    history: torch.Tensor
    lengths: torch.Tensor
    staged: torch.Tensor
    """`[blocks, keys and values, streams, branches, heads, slots, head size]`."""
    mask: torch.Tensor
    velocity: torch.Tensor


class SolverGraphs:
    """Raises if a graph cannot be captured, or differs from the solver. Not for several threads.

    A call has up to `max_frames` new frames for each stream, and `max_slots` with the earlier ones.
    """

    def __init__(
        self, solver: Solver, max_streams: int, max_frames: int, max_slots: int, max_bytes: int
    ) -> None:
        self._solver, self._max_frames = solver, max_frames
        _, blocks, _, _, heads, _, head_size = solver.cache_shape(0)
        slot_size = solver.cache_shape(1)[1:].numel()
        # A padded stream costs as much as a real one, so these are closer than powers of two.
        counts = {*fast_paths.doubling(1, max_streams), *fast_paths.doubling(3, max_streams)}
        shapes = [
            (count, slots)
            for count in sorted(counts)
            for slots in range(_SLOTS_APART, max_slots + _SLOTS_APART, _SLOTS_APART)
            if slots > max_frames + max(_CHECKED_EARLIER_FRAMES)
            and 4 * count * slots * slot_size <= max_bytes
        ]
        if not shapes:
            raise MemoryError(
                f"no stream fits a staging buffer of {max(max_bytes, 0)} bytes; raise "
                "kv_cache_memory_bytes or gpu_memory_utilization"
            )
        self._modulations = solver.modulations[0].clone()
        zeros, history = self._modulations.new_zeros, solver.empty_state(0).history[0]
        inputs = zeros(max_streams, BRANCHES, max_frames, 4 * MELS)
        velocity = zeros(max_streams, 1, max_frames, MELS)
        history = torch.stack([history] * max_streams, 1)
        lengths = zeros(max_streams, 1, 1, 1, dtype=torch.long)
        staged = zeros(slot_size * max(count * slots for count, slots in shapes))
        self._buffers = {
            (count, slots): _Buffers(
                inputs[:count],
                history[:, :count],
                lengths[:count],
                staged[: count * slots * slot_size].view(
                    blocks, 2, count, BRANCHES, heads, slots, head_size
                ),
                zeros(count, BRANCHES, 1, 1, slots),
                velocity[:count],
            )
            for count, slots in shapes
        }
        with fast_paths.capturing(inputs.device) as capture:
            self._replays = {
                shape: capture(partial(self._step, self._buffers[shape])) for shape in shapes[::-1]
            }
        self._compare()

    def shape_for(self, solves: list[Solve]) -> _Shape | None:
        """The smallest that holds them."""
        if any(solve.state is None or len(solve.mu) > self._max_frames for solve in solves):
            return None
        slots = self._max_frames + max(len(s.state.order) for s in solves if s.state)
        return next((s for s in self._buffers if s[0] >= len(solves) and s[1] >= slots), None)

    def __call__(self, solves: list[Solve], shape: _Shape) -> list[torch.Tensor]:
        """As `Solver` does."""
        buffers, first = self._buffers[shape], self._max_frames
        states = [solve.state for solve in solves if solve.state]
        sizes = [(len(s.mu), len(state.order)) for s, state in zip(solves, states, strict=True)]
        self._load(buffers, solves, sizes + [(first, 0)] * (shape[0] - len(solves)))
        history = torch.stack([state.history for state in states], 2)
        moves = []
        for index, (state, (frames, earlier)) in enumerate(zip(states, sizes, strict=True)):
            staged, cache = buffers.staged[:, :, index], state.with_room(frames)
            old, new = cache.split([earlier, frames], -2)
            moves.append((old, staged.narrow(-2, first, earlier), staged[..., :frames, :], new))
        for step, stride in enumerate(self._solver.strides):
            self._modulations.copy_(self._solver.modulations[step])
            buffers.history[:, : len(solves)] = history[step]
            for old, staged_old, _, _ in moves:
                staged_old.copy_(old[step])
            self._replays[shape]()
            buffers.inputs[..., :MELS].add_(buffers.velocity, alpha=stride)
            history[step] = buffers.history[:, : len(solves)]
            for _, _, staged_new, new in moves:
                new[step] = staged_new
        for index, state in enumerate(states):
            state.history.copy_(history[:, :, index])
        mels = buffers.inputs[:, 0, :, :MELS].clone()
        return [mel[:frames] for mel, (frames, _) in zip(mels, sizes, strict=False)]

    def _load(self, buffers: _Buffers, solves: list[Solve], sizes: list[tuple[int, int]]) -> None:
        """`sizes` has each row's new and earlier frames."""
        buffers.staged.zero_()  # Another stream's NaN would get through the mask.
        write_inputs(buffers.inputs.zero_(), solves)
        frames, earlier = upload(sizes, buffers.mask.device).T[..., None, None, None, None]
        buffers.lengths.copy_(frames[..., 0])
        slots, first = torch.arange(buffers.mask.shape[-1], device=frames.device), self._max_frames
        unused = ((slots >= frames) & (slots < first)) | (slots >= first + earlier)
        buffers.mask.zero_().masked_fill_(unused, -torch.inf)

    def _step(self, buffers: _Buffers) -> None:
        def attend(block: int, queries: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
            buffers.staged[block, ..., : self._max_frames, :] = new.transpose(0, 1)
            keys, values = buffers.staged[block].flatten(1, 2)
            mask = buffers.mask.flatten(0, 1)
            result = F.scaled_dot_product_attention(queries.flatten(0, 1), keys, values, mask)
            return result.unflatten(0, queries.shape[:2]).transpose(2, 3)

        arguments = (buffers.inputs, self._modulations, buffers.history, attend, buffers.lengths)
        buffers.velocity.copy_(self._solver.velocity(*arguments))

    def _compare(self) -> None:
        """Each graph against the solver, on one stream or on two of different lengths."""
        solver, like = self._solver, self._modulations
        sizes = list(zip((self._max_frames, 3), _CHECKED_EARLIER_FRAMES, strict=True))
        earlier_caches = [fast_paths.random_like(solver.cache_shape(n), like, n) for _, n in sizes]

        def outcome(count: int, shape: _Shape | None) -> list[torch.Tensor]:
            solves, states = [], []
            for (frames, earlier), cache in zip(sizes[:count], earlier_caches, strict=False):
                states.append(state := solver.empty_state(earlier + frames))
                state.with_room(earlier).copy_(cache)
                state.history.fill_(1 / earlier)
                noise, mu, known = fast_paths.random_like((3, frames, MELS), like, frames)
                solves.append(Solve(noise, mu, mu[:1], known, state))
            mels = self(solves, shape) if shape else solver(solves)
            return mels + [tensor for state in states for tensor in (state.cache, state.history)]

        plain: dict[int, list[torch.Tensor]] = {}
        for shape in self._buffers:
            if (count := min(shape[0], len(sizes))) not in plain:
                plain = {count: outcome(count, None)}
            for pair in zip(outcome(count, shape), plain[count], strict=True):
                fast_paths.require_close(*pair)
