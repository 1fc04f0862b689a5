"""From logits to tokens, a batch at a time, without waiting for the device.

A draw depends only on the request's seed and its position.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from ...request.sampling_params import SamplingParams, derive_seed
from ..sequence import Sequence
from ..transfer import upload

_GREEDY_BELOW = 1e-5
_MAX_TEMPERATURE = 1e30  # Finite in float32, so that a forbidden token stays at minus infinity.

ByToken = Mapping[int, float]
LogitShaper = Callable[[torch.Tensor, list[Sequence]], None]
"""Turns raw logits, a row for each sequence, in place into those that tokens are drawn from."""


def shape_logits(logits: torch.Tensor, sequences: list[Sequence]) -> None:
    """vLLM's order: biases and penalties, bans, temperature, then the cut-offs."""
    penalise(logits, sequences, [_repetitions(s, logits.shape[1]) for s in sequences])
    _add(logits, [s.loop_penalty.amounts() if s.loop_penalty else {} for s in sequences])
    forbid(logits, sequences)
    for rows, alike in drawn_alike(logits, sequences):
        apply_temperature(rows, alike[0].sampling)
        keep_likeliest(rows, alike[0].sampling)


def sample(
    logits: torch.Tensor, sequences: list[Sequence], shaper: LogitShaper = shape_logits
) -> torch.Tensor:
    """One token per row of float32 `logits`, which it overwrites."""
    shaper(logits, sequences)
    for rows, alike in drawn_alike(logits, sequences):
        # Gumbel noise, one value per token id. Unlike a search in the running sum of
        # probabilities, it rarely changes its pick when the logits are rounded differently.
        noise, generator = torch.empty_like(rows), torch.Generator(rows.device)
        for own, sequence in zip(noise, alike, strict=True):
            generator.manual_seed(derive_seed(sequence.sampling.seed, sequence.num_sampled))
            own.uniform_(generator=generator)
        rows.sub_(noise.clamp_(min=1e-12).log_().neg_().log_())
    if logits.is_cpu:
        return torch.from_numpy(logits.numpy().argmax(1))  # NumPy's is vectorised; torch's is not.
    return logits.argmax(1)


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW


def drawn_alike(
    logits: torch.Tensor,
    sequences: list[Sequence],
    kind: Callable[[Sequence], object] = lambda _: None,
) -> Iterator[tuple[torch.Tensor, list[Sequence]]]:
    """The rows that are not greedy, by temperature, cut-offs and `kind`. Changes to them last."""
    groups: dict[object, list[int]] = {}
    for index, sequence in enumerate(sequences):
        if not is_greedy(params := sequence.sampling):
            key = (params.temperature, params.top_k, params.top_p, params.min_p, kind(sequence))
            groups.setdefault(key, []).append(index)
    for members in groups.values():
        alike = [sequences[index] for index in members]
        if members[-1] - members[0] < len(members):
            yield logits[members[0] : members[-1] + 1], alike
        else:
            indices = upload(members, logits.device)
            yield (rows := logits.index_select(0, indices)), alike
            logits.index_copy_(0, indices, rows)


def apply_temperature(logits: torch.Tensor, params: SamplingParams) -> None:
    logits.sub_(logits.amax(-1, keepdim=True)).div_(min(params.temperature, _MAX_TEMPERATURE))


def _spread(logits: torch.Tensor, by_row: list[ByToken]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's values by token, as places in the flattened logits and their values."""
    size = logits.shape[1]
    places = [row * size + token for row, own in enumerate(by_row) for token in own]
    values = [value for own in by_row for value in own.values()]
    return upload(places, logits.device), upload(values, logits.device, logits.dtype)


def _add(logits: torch.Tensor, amounts: list[ByToken]) -> None:
    if any(amounts):
        logits.view(-1).index_add_(0, *_spread(logits, amounts))


def _repetitions(sequence: Sequence, size: int) -> ByToken:
    if (penalty := sequence.sampling.repetition_penalty) == 1:
        return {}
    return {token: penalty for token in set(sequence.token_ids) if token < size}


def penalise(logits: torch.Tensor, sequences: list[Sequence], repetitions: list[ByToken]) -> None:
    """The biases, then each row's factors for `repetitions`, then presence and frequency."""
    _add(logits, [sequence.sampling.logit_bias or {} for sequence in sequences])
    if any(repetitions):
        (places, factors), flat = _spread(logits, repetitions), logits.view(-1)
        scores = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(scores < 0, scores * factors, scores / factors))
    _add(logits, [_presence(sequence) for sequence in sequences])


def _presence(sequence: Sequence) -> ByToken:
    once, each = sequence.sampling.presence_penalty, sequence.sampling.frequency_penalty
    if not (once or each):
        return {}
    return {token: -once - each * uses for token, uses in Counter(sequence.sampled_ids).items()}


def forbid(logits: torch.Tensor, sequences: list[Sequence]) -> None:
    _keep_to_grammars(logits, sequences)
    places, size = [], logits.shape[1]
    for index, sequence in enumerate(sequences):
        if sequence.grammar:
            continue
        forbidden = [*_banned(sequence), *_premature(sequence)]
        if allowance := sequence.sampling.allowed_token_ids:
            # If the bans leave none of the allowed tokens, the allowance wins.
            allowed = upload(list(set(allowance) - set(forbidden) or set(allowance)), logits.device)
            scores = logits[index].index_select(0, allowed)
            logits[index].fill_(-torch.inf).index_copy_(0, allowed, scores)
        else:
            places += [index * size + token for token in forbidden if token < size]
    if places:
        logits.view(-1).index_fill_(0, upload(places, logits.device), -torch.inf)


def _keep_to_grammars(logits: torch.Tensor, sequences: list[Sequence]) -> None:
    """An allowance or a ban gives way where the grammar would leave no token."""
    masks = {
        index: sequence.grammar.follow(sequence.sampled_ids)
        .result()
        .within(sequence.sampling.allowed_token_ids)
        .without(_banned(sequence))
        .without(_premature(sequence))
        for index, sequence in enumerate(sequences)
        if sequence.grammar
    }
    size = logits.shape[1]
    if logits.is_cpu:
        for index, mask in masks.items():
            barred = np.unpackbits(~mask.bits, count=size, bitorder="little").view(bool)
            np.putmask(logits[index].numpy(), barred, -np.inf)
    elif masks:  # The bits go up packed.
        packed = np.full((len(logits), len(masks[min(masks)].bits), 1), 255, np.uint8)
        packed[list(masks), :, 0] = [mask.bits for mask in masks.values()]
        weights = upload([1 << bit for bit in range(8)], logits.device, torch.uint8)
        flags = upload(torch.from_numpy(packed), logits.device) & weights
        logits.masked_fill_(flags.flatten(1)[:, :size] == 0, -torch.inf)


def _banned(sequence: Sequence) -> list[int]:
    return [
        phrase[-1]
        for phrase in sequence.banned_phrases
        if len(phrase) == 1 or sequence.sampled_ids[1 - len(phrase) :] == phrase[:-1]
    ]


def _premature(sequence: Sequence) -> frozenset[int]:
    if sequence.num_sampled < sequence.sampling.min_tokens:
        return sequence.stop_token_ids | sequence.closing_token_ids
    if sequence.grammar and sequence.sampling.ignore_eos:
        return sequence.eos_token_ids
    return frozenset()


def largest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` largest values, from the largest down."""
    if not logits.is_cpu:
        return logits.topk(count).values
    values = logits.numpy()  # NumPy's selection and sort are vectorised.
    if count < values.shape[-1]:
        values = np.partition(values, -count)[..., -count:]
    return torch.from_numpy(np.sort(values)).flip(-1)


def cut_below(logits: torch.Tensor, floor: torch.Tensor) -> None:
    logits.masked_fill_(logits < floor, -torch.inf)


def keep_likeliest(logits: torch.Tensor, params: SamplingParams) -> None:
    """Apply top-k, then top-p, then min-p, to each row."""
    size = logits.shape[-1]
    count = params.top_k if 0 < params.top_k < size else size
    if count < size or params.top_p < 1:
        likeliest = largest(logits, count)
        if count < size:
            cut_below(logits, likeliest[..., -1:])
        if params.top_p < 1:
            mass = (likeliest - logits.logsumexp(-1, keepdim=True)).exp_().cumsum(-1)
            inside = (mass < params.top_p).sum(-1, keepdim=True).clamp_(max=count - 1)
            cut_below(logits, likeliest.gather(-1, inside))
    if params.min_p > 0:
        cut_below(logits, logits.amax(-1, keepdim=True) + math.log(params.min_p))
