"""How the talker chooses a speech code, which is not how a text model chooses a token."""

import math
from collections import Counter

import torch

from omni_runtime.engine.sampling import sampler
from omni_runtime.engine.sequence import Sequence
from omni_runtime.stage import SamplingParams

_PENALTY_WINDOW = 16
_ALWAYS_KEPT = 3


def shape_code_logits(logits: torch.Tensor, sequences: list[Sequence]) -> None:
    """A penalty for each use in the last 16 codes, top-p, then top-k, and only then the bans."""
    sampler.penalise(logits, sequences, [_repetitions(sequence) for sequence in sequences])
    for rows, alike in sampler.drawn_alike(logits, sequences, lambda s: bool(s.sampled_ids)):
        params = alike[0].sampling
        sampler.apply_temperature(rows, params)
        # The first code is never cut off.
        floor = _lowest_kept(rows, params) if alike[0].sampled_ids else None
        sampler.forbid(rows, alike)
        if floor is not None:
            sampler.cut_below(rows, torch.minimum(floor, rows.amax(1, keepdim=True)))
    if any(sampler.is_greedy(sequence.sampling) for sequence in sequences):
        sampler.forbid(logits, sequences)


def _repetitions(sequence: Sequence) -> sampler.ByToken:
    if (penalty := sequence.sampling.repetition_penalty) == 1:
        return {}
    uses = Counter(sequence.sampled_ids[-_PENALTY_WINDOW:])
    # A power would raise where a product becomes infinite.
    return {code: math.prod([penalty] * count) for code, count in uses.items()}


def _lowest_kept(logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    size = logits.shape[1]
    count = min(max(params.top_k, _ALWAYS_KEPT), size) if params.top_k > 0 else size
    likeliest = sampler.largest(logits, count)
    probabilities = (likeliest - logits.logsumexp(1, keepdim=True)).exp()
    cut = probabilities < params.min_p * probabilities[:, :1]
    if params.top_p < 1:
        cut |= probabilities.cumsum(1) - probabilities >= params.top_p
    cut[:, :_ALWAYS_KEPT].zero_()
    return likeliest.masked_fill(cut, torch.inf).amin(1, keepdim=True)
