"""From logits to tokens. A draw depends only on the request's seed and its position."""

from collections.abc import Callable

import torch

from ..sampling_params import SamplingParams, derive_seed
from ..stage import Logprob
from .sequence import Sequence

_GREEDY_BELOW = 1e-5
_MAX_TEMPERATURE = 1e30  # Finite in float32, so that a forbidden token stays at minus infinity.
_NUCLEUS_GUESS = 512

LogitShaper = Callable[[torch.Tensor, Sequence], None]
"""Turns one row of raw logits, in place, into those that the token is drawn from."""


def shape_logits(row: torch.Tensor, sequence: Sequence) -> None:
    """vLLM's order: biases and penalties, bans, temperature, then the cut-offs."""
    params = sequence.sampling
    add_bias(row, params)
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(sequence.token_ids)), device=row.device)
        penalise(row, seen[seen < len(row)], params.repetition_penalty)  # Some are input only.
    penalise_presence(row, sequence)
    forbid(row, sequence)
    if not is_greedy(params):
        apply_temperature(row, params)
        keep_likeliest(row, params)


def sample(
    logits: torch.Tensor, sequences: list[Sequence], shaper: LogitShaper = shape_logits
) -> list[int]:
    """One token per row of float32 `logits`, which it overwrites."""
    for row, sequence in zip(logits, sequences, strict=True):
        shaper(row, sequence)
        if not is_greedy(sequence.sampling):
            # Gumbel noise, one value per token id. Unlike a search in the running sum of
            # probabilities, it rarely changes its pick when the logits are rounded differently.
            generator = torch.Generator(row.device)
            generator.manual_seed(derive_seed(sequence.sampling.seed, sequence.num_sampled))
            uniform = torch.rand(row.shape, generator=generator, device=row.device)
            row.sub_(uniform.clamp_(min=1e-12).log_().neg_().log_())
    if logits.is_cpu:
        return logits.numpy().argmax(1).tolist()  # NumPy's is vectorised; torch's is not.
    return logits.argmax(1).tolist()


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW


def apply_temperature(row: torch.Tensor, params: SamplingParams) -> None:
    row.sub_(row.max()).div_(min(params.temperature, _MAX_TEMPERATURE))


def add_bias(row: torch.Tensor, params: SamplingParams) -> None:
    if params.logit_bias:
        row[list(params.logit_bias)] += row.new_tensor(list(params.logit_bias.values()))


def penalise(row: torch.Tensor, tokens: torch.Tensor, penalty: float | torch.Tensor) -> None:
    scores = row[tokens]
    row[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)


def penalise_presence(row: torch.Tensor, sequence: Sequence) -> None:
    params = sequence.sampling
    if (params.presence_penalty or params.frequency_penalty) and sequence.num_sampled:
        seen, counts = torch.tensor(sequence.sampled_ids, device=row.device).unique(
            return_counts=True
        )
        row[seen] -= params.presence_penalty + params.frequency_penalty * counts


def forbid(row: torch.Tensor, sequence: Sequence) -> None:
    params = sequence.sampling
    forbidden = [
        phrase[-1]
        for phrase in sequence.banned_phrases
        if len(phrase) == 1 or sequence.sampled_ids[1 - len(phrase) :] == phrase[:-1]
    ]
    if sequence.num_sampled < params.min_tokens:
        forbidden += sequence.stop_token_ids | sequence.closing_token_ids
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
    own = log_probabilities[token] if token < len(log_probabilities) else -torch.inf
    entries = {token: Logprob(float(own), int((log_probabilities > own).sum()) + 1)}
    values, ids = log_probabilities.topk(min(count, len(log_probabilities)))
    for rank, (value, other) in enumerate(zip(values.tolist(), ids.tolist(), strict=True), 1):
        entries.setdefault(other, Logprob(value, rank))
    return entries
