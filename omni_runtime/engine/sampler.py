"""From logits to tokens. A draw depends only on the request's seed and its position."""

import torch

from ..sampling_params import SamplingParams, derive_seed
from ..stage import Logprob
from .sequence import Sequence

_GREEDY_BELOW = 1e-5
_MAX_TEMPERATURE = 1e30  # Finite in float32, so that a forbidden token stays at minus infinity.
_NUCLEUS_GUESS = 512


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> list[int]:
    """One token per row of float32 `logits`, which it overwrites."""
    for row, sequence in zip(logits, sequences, strict=True):
        _penalise(row, sequence)
        _forbid(row, sequence)
        if sequence.sampling.temperature >= _GREEDY_BELOW:
            row.sub_(row.max()).div_(min(sequence.sampling.temperature, _MAX_TEMPERATURE))
            keep_likeliest(row, sequence.sampling)
            # Gumbel noise, one value per token id. Unlike a search in the running sum of
            # probabilities, it rarely changes its pick when the logits are rounded differently.
            generator = torch.Generator(row.device)
            generator.manual_seed(derive_seed(sequence.sampling.seed, sequence.num_sampled))
            uniform = torch.rand(row.shape, generator=generator, device=row.device)
            row.sub_(uniform.clamp_(min=1e-12).log_().neg_().log_())
    if logits.is_cpu:
        return logits.numpy().argmax(1).tolist()  # NumPy's is vectorised; torch's is not.
    return logits.argmax(1).tolist()


def _penalise(row: torch.Tensor, sequence: Sequence) -> None:
    params = sequence.sampling
    if params.logit_bias:
        row[list(params.logit_bias)] += row.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(sequence.token_ids)), device=row.device)
        scores, penalty = row[seen], params.repetition_penalty
        row[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if (params.presence_penalty or params.frequency_penalty) and sequence.num_sampled:
        seen, counts = torch.tensor(sequence.sampled_ids, device=row.device).unique(
            return_counts=True
        )
        row[seen] -= params.presence_penalty + params.frequency_penalty * counts


def _forbid(row: torch.Tensor, sequence: Sequence) -> None:
    params = sequence.sampling
    forbidden = [
        phrase[-1]
        for phrase in sequence.banned_phrases
        if len(phrase) == 1 or sequence.sampled_ids[1 - len(phrase) :] == phrase[:-1]
    ]
    if sequence.num_sampled < params.min_tokens:
        forbidden += sequence.stop_token_ids
    if params.allowed_token_ids:
        # If the bans leave none of the allowed tokens, the allowance wins.
        allowed = list(set(params.allowed_token_ids) - set(forbidden)) or params.allowed_token_ids
        scores = row[allowed]
        row.fill_(-torch.inf)[allowed] = scores
    elif forbidden:
        row[forbidden] = -torch.inf


def keep_likeliest(row: torch.Tensor, params: SamplingParams) -> None:
    """Apply top-k, then top-p, then min-p, to one row of logits."""
    if 0 < params.top_k < len(row):
        row.masked_fill_(row < row.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p < 1:
        probabilities = row.softmax(0)
        # Sorting a whole vocabulary is slow, and the nucleus is nearly always small.
        likeliest = probabilities.topk(min(_NUCLEUS_GUESS, len(row))).values
        if likeliest.sum() < params.top_p:
            likeliest = probabilities.sort(descending=True).values
        inside = (likeliest.cumsum(0) < params.top_p).sum().clamp_(max=len(likeliest) - 1)
        row.masked_fill_(probabilities < likeliest[inside], -torch.inf)
    if params.min_p > 0:
        row.masked_fill_((row - row.max()).exp_() < params.min_p, -torch.inf)


def top_logprobs(log_probabilities: torch.Tensor, token: int, count: int) -> dict[int, Logprob]:
    """The given token's entry, then those of the `count` likeliest."""
    own = log_probabilities[token]
    entries = {token: Logprob(float(own), int((log_probabilities > own).sum()) + 1)}
    values, ids = log_probabilities.topk(min(count, len(log_probabilities)))
    for rank, (value, other) in enumerate(zip(values.tolist(), ids.tolist(), strict=True), 1):
        entries.setdefault(other, Logprob(value, rank))
    return entries
