"""Log-probabilities, ranked on the device."""

import torch

from ...stage import Logprob
from ..transfer import Readback


def top_logprobs(
    scores: torch.Tensor, tokens: torch.Tensor, counts: list[int], readback: Readback
) -> list[dict[int, Logprob]]:
    """For each row of `scores`: its token's entry, then those of its `count` likeliest.

    They are empty until `readback` has been waited for.
    """
    size, tokens = scores.shape[1], tokens[:, None]
    own = scores.gather(1, tokens.clamp(max=size - 1))
    own.masked_fill_(tokens >= size, -torch.inf)  # Some ids are input only.
    ranks = (scores > own).sum(1) + 1
    columns = (tokens[:, 0], own[:, 0], ranks, *scores.topk(min(max(counts), size)))
    copies = [readback.copy(column) for column in columns]
    entries: list[dict[int, Logprob]] = [{} for _ in counts]

    def fill() -> None:
        rows = zip(entries, counts, *(copy.tolist() for copy in copies), strict=True)
        for entry, count, token, logprob, rank, values, ids in rows:
            entry[token] = Logprob(logprob, rank)
            for index, other in enumerate(ids[:count]):
                entry.setdefault(other, Logprob(values[index], index + 1))

    readback.then(fill)
    return entries
