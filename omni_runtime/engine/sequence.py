"""One request's state inside the engine."""

from dataclasses import dataclass, field

import torch

from ..sampling_params import SamplingParams


@dataclass(eq=False)
class Sequence:
    request_id: str
    sampling: SamplingParams
    token_ids: list[int]
    """The prompt, then what was sampled."""
    embeddings: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    """(position, rows): the rows stand in for the token embeddings from that position on."""
    eos_token_ids: frozenset[int] = frozenset()
    banned_phrases: list[list[int]] = field(default_factory=list)
    prompt_complete: bool = True
    """False while more of the prompt is to come through `Engine.extend`."""
    return_hidden: bool = False

    num_sampled: int = field(default=0, init=False)
    num_cached: int = field(default=0, init=False)
    num_reported: int = field(default=0, init=False)
    """Positions whose results went out already. Preemption does not reset it."""
    pages: list[int] = field(default_factory=list, init=False)

    @property
    def num_uncached(self) -> int:
        return len(self.token_ids) - self.num_cached

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids) - self.num_sampled

    @property
    def sampled_ids(self) -> list[int]:
        return self.token_ids[self.prompt_length :]

    @property
    def stop_token_ids(self) -> frozenset[int]:
        eos = frozenset() if self.sampling.ignore_eos else self.eos_token_ids
        return eos.union(self.sampling.stop_token_ids)
