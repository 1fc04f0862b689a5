"""Speech codes to a mel in a given voice: a whole utterance at once, or a stream of calls."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from omni_runtime.engine.gpu import fast_paths

from ..files import FlowConfig
from ..voice.voice_prompt import VoicePrompt
from .flow_encoder import KEPT_TAIL_FRAMES, LOOKAHEAD, EncoderState, FlowEncoder
from .layers import Reader
from .solver import MELS, Solve, Solver, SolverState
from .solver_graphs import SolverGraphs

SILENCE = [4218] * LOOKAHEAD


@dataclass
class FlowState:
    prompt_frames: int
    speaker: torch.Tensor
    encoder: EncoderState
    solver: SolverState


@dataclass(frozen=True)
class FlowCall:
    state: FlowState
    codes: list[int]
    last: bool
    noise: torch.Tensor
    """The request's table, with a row for each slot of the solver's cache."""


def count_slots(prompt_frames: int, codes_per_call: int) -> int:
    """The most frames that a stream's cache holds."""
    return prompt_frames + KEPT_TAIL_FRAMES + 2 * (codes_per_call + LOOKAHEAD)


class Flow:
    """Mels are `[frames, 80]`."""

    def __init__(self, read: Reader, config: FlowConfig, num_steps: int) -> None:
        self.num_codes, self._device = config.vocab_size, read.device
        self._speaker = read.linear("spk_embed_affine_layer", MELS, config.spk_embed_dim)
        self.encoder = FlowEncoder(read, config)
        self._solver = Solver(read.at("decoder.estimator"), config.decoder, num_steps)
        self.graphs: SolverGraphs | None = None

    def capture(
        self, max_streams: int, codes_per_call: int, max_prompt_frames: int, max_bytes: int
    ) -> None:
        """From now on `advance` replays graphs, if they pass their check."""
        frames = 2 * (codes_per_call + LOOKAHEAD)
        slots = count_slots(max_prompt_frames, codes_per_call)
        build = partial(SolverGraphs, self._solver, max_streams, frames, slots, max_bytes)
        self.graphs = fast_paths.checked("Solving the flow by CUDA graphs", build, self._device)

    def cache_bytes(self, slots: int) -> int:
        return 4 * self._solver.cache_shape(slots).numel()

    def _speaker_row(self, prompt: VoicePrompt) -> torch.Tensor:
        return self._speaker(F.normalize(prompt.speaker[None]))

    @torch.inference_mode()
    def whole(self, prompt: VoicePrompt, codes: list[int], noise: torch.Tensor) -> torch.Tensor:
        mu = self.encoder(prompt.codes + codes, self.encoder.empty_state(), last=True)
        known = F.pad(prompt.mel, (0, 0, 0, 2 * len(codes)))
        (mel,) = self._solver([Solve(noise, mu, self._speaker_row(prompt), known, None)])
        return mel[len(prompt.mel) :]

    @torch.inference_mode()
    def prime(self, prompt: VoicePrompt, noise: torch.Tensor) -> FlowState:
        """The state after the voice's own frames. Streams start from a `fork` of it."""
        frames, speaker = len(prompt.mel), self._speaker_row(prompt)
        encoder, solver = self.encoder.empty_state(), self._solver.empty_state(frames)
        mu = self.encoder(prompt.codes + SILENCE, encoder, last=False)
        self._solver([Solve(noise, mu, speaker, prompt.mel, solver)])
        return FlowState(frames, speaker, encoder, solver)

    @torch.inference_mode()
    def fork(self, primed: FlowState, slots: int) -> FlowState:
        solver = self._solver.empty_state(slots)
        solver.history.copy_(primed.solver.history)
        solver.cache[..., : primed.prompt_frames, :] = primed.solver.cache
        solver.order += primed.solver.order
        return FlowState(primed.prompt_frames, primed.speaker, deepcopy(primed.encoder), solver)

    @torch.inference_mode()
    def advance(self, calls: list[FlowCall]) -> list[torch.Tensor]:
        """Each stream's new frames, solved in one batch whatever their voices."""
        solves = []
        for call in calls:
            state = call.state
            mu = self.encoder(call.codes, state.encoder, call.last)
            noise = call.noise.narrow(0, len(state.solver.order), len(mu))
            solves.append(Solve(noise, mu, state.speaker, torch.zeros_like(mu), state.solver))
        if self.graphs and (shape := self.graphs.shape_for(solves)):
            mels = self.graphs(solves, shape)
        else:
            mels = self._solver(solves)
        for state in (call.state for call in calls if not call.last):
            state.encoder.trim(state.prompt_frames)
            state.solver.trim(state.prompt_frames)
        return mels
