"""How the talker chooses a speech code, which is not how a text model chooses a token."""

from collections import Counter

import torch

from omni_runtime.engine import sampler
from omni_runtime.engine.sequence import Sequence
from omni_runtime.stage import SamplingParams

_PENALTY_WINDOW = 16
_ALWAYS_KEPT = 3


def shape_code_logits(row: torch.Tensor, sequence: Sequence) -> None:
    """A penalty for each use in the last 16 codes, top-p, then top-k, and only then the bans."""
    params, codes = sequence.sampling, sequence.sampled_ids
    sampler.add_bias(row, params)
    if codes and params.repetition_penalty != 1:
        uses = Counter(codes[-_PENALTY_WINDOW:])
        factors = params.repetition_penalty ** row.new_tensor(list(uses.values()))
        sampler.penalise(row, torch.tensor(list(uses), device=row.device), factors)
    sampler.penalise_presence(row, sequence)
    floor = None
    if not sampler.is_greedy(params):
        sampler.apply_temperature(row, params)
        floor = _lowest_kept(row, params) if codes else None  # The first code is never cut off.
    sampler.forbid(row, sequence)
    if floor is not None:
        row.masked_fill_(row < torch.minimum(floor, row.max()), -torch.inf)


def _lowest_kept(row: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    count = min(max(params.top_k, _ALWAYS_KEPT), len(row)) if params.top_k > 0 else len(row)
    likeliest = row.topk(count).values
    probabilities = (likeliest - row.logsumexp(0)).exp()
    kept = probabilities >= params.min_p * probabilities[0]
    if params.top_p < 1:
        kept &= probabilities.cumsum(0) - probabilities < params.top_p
    kept[:_ALWAYS_KEPT] = True
    return likeliest.masked_fill(~kept, torch.inf).min()
