"""One request's state inside the engine."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..request.sampling_params import SamplingParams
from .sampling.loop_penalty import LoopPenalty
from .sampling.loops import LoopWatch


@dataclass(frozen=True)
class CrossSpan:
    """From `start` up to the next span, tokens attend to these rows of the `cross_states`."""

    start: int
    visible: list[range]
    with_mlp: bool = True


@dataclass(eq=False)
class Sequence:
    request_id: str
    sampling: SamplingParams
    token_ids: list[int]
    """The prompt, then what was sampled; in turns, if it is resumable."""
    embeddings: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    """(position, rows): the rows stand in for the token embeddings from that position on."""
    eos_token_ids: frozenset[int] = frozenset()
    banned_phrases: list[list[int]] = field(default_factory=list)
    closing_token_ids: frozenset[int] = frozenset()
    """They do not stop the reply, but lead to its end, so `min_tokens` bans them too."""
    prompt_complete: bool = True
    """False while more of the prompt is to come through `Engine.extend`."""
    hidden_from: int | None = None
    """The first position whose final hidden state is wanted."""
    reads_last_token: bool = False
    """If a limit cuts it off, it takes one more step, for its last token's hidden state."""
    resumable: bool = False
    """At its end it keeps its cache and waits for `Engine.extend` or `Engine.drop`."""
    sampled_ids: list[int] = field(default_factory=list)
    added_rows: list[torch.Tensor] | None = None
    """One for each sampled token, added to its embedding. The sequence waits for the next."""
    last_row_repeats: bool = False
    """No more `added_rows` will come."""
    cross_states: list[torch.Tensor] = field(default_factory=list)
    cross_spans: list[CrossSpan] = field(default_factory=list)
    forced_ids: deque[int] = field(default_factory=deque)
    """These are taken in place of the next draws, and computed as a prompt is."""
    cache_salt: str = ""
    """It shares pages only with sequences that have the same."""
    loop_watch: LoopWatch | None = None
    loop_penalty: LoopPenalty | None = None

    is_cut: bool = field(default=False, init=False)
    """Only the step for `reads_last_token` is left."""
    held: bool = field(default=False, init=False)
    """Its reader is behind. It is not run, and gives up its pages to any that need them."""
    num_unannounced: int = field(default=0, init=False)
    """The last tokens, which were forced, and for which no result has gone out."""
    cross_cache: dict[object, torch.Tensor] = field(default_factory=dict, init=False)
    """Keys and values by layer. Like its pages, it has them only while it runs."""
    positions: torch.Tensor | None = field(default=None, init=False)
    _next_position: int = field(default=0, init=False)
    num_cached: int = field(default=0, init=False)
    num_reported: int = field(default=0, init=False)
    """Positions whose results went out already. Preemption does not reset it."""
    pages: list[int] = field(default_factory=list, init=False)
    page_keys: list[bytes] = field(default_factory=list, init=False)
    cross_digests: list[bytes] = field(default_factory=list, init=False)
    num_published: int = field(default=0, init=False)
    """Its first pages, which other sequences can find."""
    is_finite: bool = field(default=True, init=False)
    """Once its states were not, no more of its pages are published."""
    num_reused: int = field(default=0, init=False)
    """Positions that it never computed, as the prefix cache had them."""

    @property
    def num_uncached(self) -> int:
        """Those that can be computed now."""
        return 0 if self.held else len(self.token_ids) - self._num_starved - self.num_cached

    @property
    def _num_starved(self) -> int:
        if self.added_rows is None or self.last_row_repeats:
            return 0
        return max(0, self.num_sampled - len(self.added_rows))

    @property
    def first_needed(self) -> int:
        """The first position that must be computed, because its hidden state is still wanted."""
        first = len(self.token_ids) - self._num_starved - 1
        if self.hidden_from is not None:
            first = min(first, max(self.hidden_from, self.num_reported))
        if self.sampling.prompt_logprobs is not None:
            first = min(first, self.num_reported)
        if self.sampling.logprobs is not None:
            first = min(first, len(self.token_ids) - self.num_unannounced - 1)
        return max(first, 0)

    def given_rows(self, start: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """The parts of `embeddings` between these positions."""
        for position, rows in self.embeddings:
            if position < end and start < position + rows.shape[0]:
                first = max(position, start)
                yield first, rows[first - position : end - position]

    def rows_to_add(self, start: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """The `added_rows` of these positions."""
        if added := self.added_rows:
            first = self.prompt_length
            for position in range(max(first, start), end):
                yield position, added[min(position - first, len(added) - 1)]

    @property
    def num_cross_rows(self) -> int:
        return sum(map(len, self.cross_states))

    def set_positions(self, positions: torch.Tensor) -> None:
        """`[prompt tokens, 3]`. Later tokens count on from the largest."""
        self.positions, self._next_position = (
            positions,
            int(positions.max()) + 1 if len(positions) else 0,
        )

    def three_axes(self, start: int, end: int) -> list[list[int]]:
        given = [] if self.positions is None else self.positions[start:end].tolist()
        shift = self._next_position - (0 if self.positions is None else len(self.positions))
        return given + [[index + shift] * 3 for index in range(start + len(given), end)]

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids) - self.num_sampled

    @property
    def num_sampled(self) -> int:
        return len(self.sampled_ids)

    @property
    def stop_token_ids(self) -> frozenset[int]:
        eos = frozenset() if self.sampling.ignore_eos else self.eos_token_ids
        return eos.union(self.sampling.stop_token_ids)

    def finish_reason(self, token: int, max_length: int) -> str | None:
        """Whether the reply would end with this as its next token."""
        if token in self.stop_token_ids:
            return "stop"
        at_limit = self.num_sampled + 1 == self.sampling.max_tokens
        is_full = len(self.token_ids) + 1 == max_length
        return "length" if at_limit or is_full or self.is_looping else None

    @property
    def is_looping(self) -> bool:
        return self.loop_watch is not None and self.loop_watch.is_loop

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        self.sampled_ids.append(token)
        if self.loop_watch:
            self.loop_watch.push(token)
        if self.loop_penalty:
            self.loop_penalty.push(token)

    def take_forced(self, max_length: int) -> None:
        """All but one that ends the reply, or is the last: that one stands in for a draw."""
        forced = self.forced_ids
        while len(forced) > 1 and not self.finish_reason(forced[0], max_length):
            self.append(forced.popleft())
            self.num_unannounced += 1

    def pause(self, drop_last: bool) -> None:
        """Wait for more input. A stop token is dropped: it is not fed back."""
        self.prompt_complete = False
        if drop_last:
            del self.token_ids[-1], self.sampled_ids[-1]
