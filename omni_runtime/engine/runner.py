"""Runs batches on the device. It owns the cache, the attention back end and the graphs."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import torch

from .batch import Batch
from .cache.kv_cache import allocate_cache
from .gpu import fast_paths
from .gpu.decode_graphs import DecodeGraphs
from .gpu.flash_attention import FLASH_PAGE_SIZE, FlashAttention, find_kernel
from .model.attention import Attention, PagedAttention
from .model.cross_attention import plan_cross_attention
from .model.decoder import BaseDecoder
from .model.inputs import embed, positions_of
from .reports import StepResult, report
from .sampling.logprobs import top_logprobs
from .sampling.sampler import LogitShaper, sample
from .sequence import Sequence
from .settings import EngineSettings
from .transfer import Readback, upload

_PAGE_SIZE = 16


@dataclass
class _Step:
    batch: Batch[Sequence]
    hidden: torch.Tensor
    readback: Readback | None = None
    """None until its sampling is under way."""
    results: dict[Sequence, list[StepResult]] = field(default_factory=dict)
    drawn: dict[Sequence, int] = field(default_factory=dict)
    """Each sequence's place in `tokens`, which are on the device."""
    tokens: torch.Tensor | None = None


class ModelRunner:
    """Call `launch` and `collect` in turn, or launch one step ahead of the one being collected.

    A step samples only when the next is launched, or when it is collected. By then the step before
    it has been recorded, so penalties and bans see the whole reply in either loop.
    """

    def __init__(
        self, decoder: BaseDecoder, settings: EngineSettings, card_share: float, shaper: LogitShaper
    ) -> None:
        self.decoder, self.shaper = decoder, shaper
        fast_paths.avoid_cudnn_attention(decoder.device)
        self.flash_kernel = kernel = find_kernel(decoder, settings.page_size)
        page_size = settings.page_size or (FLASH_PAGE_SIZE if kernel else _PAGE_SIZE)
        self.cache = cache = allocate_cache(decoder, settings, page_size, card_share)
        self.graphs: DecodeGraphs | None = None
        if fast_paths.apply_to(decoder.device) and not settings.enforce_eager:
            limits = (settings.max_num_seqs, cache.max_length)
            capture = partial(DecodeGraphs, decoder, cache.pages, kernel, *limits)
            self.graphs = fast_paths.checked("Decoding by CUDA graphs", capture, decoder.device)
        self._launched: deque[_Step] = deque()

    @property
    def num_launched(self) -> int:
        return len(self._launched)

    def abandon(self) -> list[Batch[Sequence]]:
        """Forget the steps that were not collected, and return their batches."""
        steps, self._launched = self._launched, deque()
        return [step.batch for step in steps]

    def launch(self, batch: Batch[Sequence]) -> None:
        """On a GPU it returns without waiting for the device."""
        token_ids = [token for piece in batch.slices.values() for token in piece.token_ids or [0]]
        tokens = upload(token_ids, self.decoder.device)
        if self._launched:
            self._sample(before := self._launched[-1])
            _pass_on_draws(before, batch, tokens)
        self._launched.append(_Step(batch, self._forward(batch, tokens)))

    def collect(self) -> dict[Sequence, list[StepResult]]:
        """Wait for the oldest step. A drawn token is in the last of a sequence's results."""
        self._sample(self._launched[0]).wait()
        return self._launched.popleft().results

    def _forward(self, batch: Batch[Sequence], tokens: torch.Tensor) -> torch.Tensor:
        decoder, slices = self.decoder, list(batch.slices.values())
        embedded, positions = embed(batch, tokens, decoder), positions_of(batch, decoder)
        cross = plan_cross_attention(batch, decoder.device) if decoder.config.cross_layers else None
        if self.graphs and cross is None and (shape := self.graphs.shape_for(slices)):
            return self.graphs.run(shape, slices, embedded, positions)
        attention: Attention
        if self.flash_kernel:
            attention = FlashAttention.of(self.flash_kernel, self.cache.pages, slices)
        else:
            attention = PagedAttention(self.cache.pages, slices)
        return decoder.forward(embedded, upload(positions, decoder.device), attention, cross)

    def _sample(self, step: _Step) -> Readback:
        """Start the step's draws and its copies to the host, unless they are under way."""
        if step.readback is None:
            _take_back_late(step.batch)
            readback, rows = Readback(self.decoder.device), {}
            for sequence, piece, shift in step.batch.placed():
                if piece in sequence.in_flight:
                    step.results[sequence] = report(
                        sequence, piece, step.hidden, shift, self.decoder.logits, readback
                    )
                    if piece.draws:
                        rows[sequence] = piece.end - 1 + shift
            if rows:
                self._draw(step, rows, readback)
            readback.close()
            step.readback = readback
        return step.readback

    def _draw(self, step: _Step, rows: dict[Sequence, int], readback: Readback) -> None:
        hidden, sequences = step.hidden, list(rows)
        results = [step.results[sequence][-1] for sequence in sequences]
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(list(rows.values()), hidden.device))
        logits = self.decoder.logits(hidden)
        counts = {i: n for i, s in enumerate(sequences) if (n := s.sampling.logprobs) is not None}
        if counts:
            # Taken first: log-probabilities are the model's own, before penalties and temperature.
            scored = upload(list(counts), logits.device)
            scores = logits.index_select(0, scored).log_softmax(1)
        step.tokens = tokens = sample(logits, sequences, self.shaper)
        step.drawn = {sequence: index for index, sequence in enumerate(sequences)}
        for index, sequence in enumerate(sequences):
            if sequence.forced_ids:
                tokens[index].fill_(sequence.forced_ids[0])
        if counts:
            entries = top_logprobs(scores, tokens[scored], list(counts.values()), readback)
            for index, entry in zip(counts, entries, strict=True):
                results[index].logprobs = entry
        on_host = tokens if tokens.is_cpu else readback.copy(tokens)

        def fill() -> None:
            for result, token in zip(results, on_host.tolist(), strict=True):
                result.token_id = token

        readback.then(fill)


def _take_back_late(batch: Batch[Sequence]) -> None:
    """A sequence whose mask is slow does not draw. Its slice is scheduled again."""
    for sequence, piece in batch.slices.items():
        if sequence.grammar and piece.draws and piece in sequence.in_flight:
            holds_up_others = len(batch.slices) > 1
            if not sequence.grammar.is_ready(sequence.sampled_ids, holds_up_others):
                sequence.in_flight.clear()


def _pass_on_draws(before: _Step, batch: Batch[Sequence], tokens: torch.Tensor) -> None:
    """Put the tokens that the host has not seen yet into `tokens`, without leaving the device."""
    places = {
        piece.start + shift: before.drawn[sequence]
        for sequence, piece, shift in batch.placed()
        if not piece.token_ids and piece in sequence.in_flight
    }
    if places and before.tokens is not None:
        rows, sources = upload([list(places), list(places.values())], tokens.device)
        tokens.index_copy_(0, rows, before.tokens.index_select(0, sources))
