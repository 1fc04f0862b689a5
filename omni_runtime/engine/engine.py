"""Continuous batching: each step schedules, runs one packed forward pass, and samples."""

import itertools
import logging
from dataclasses import dataclass, field
from functools import partial

import torch

from ..errors import InputError, is_out_of_memory
from ..stage import Logprob, SamplingParams
from .cache.kv_cache import allocate_cache
from .gpu import fast_paths
from .gpu.decode_graphs import DecodeGraphs
from .gpu.flash_attention import FLASH_PAGE_SIZE, FlashAttention, find_kernel
from .model.attention import Attention, PagedAttention, packing_order
from .model.cross_attention import plan_cross_attention
from .model.decoder import Decoder
from .model.inputs import embed, positions_of
from .sampling.logprobs import top_logprobs
from .sampling.sampler import LogitShaper, sample, shape_logits
from .scheduler import Scheduler, Slice
from .sequence import Sequence
from .settings import EngineSettings
from .transfer import Readback, upload

logger = logging.getLogger(__name__)

_CPU_KEPT_TOKENS = 8192  # A card's cache is allocated whole; a CPU's takes memory as it fills.
_PAGE_SIZE = 16
_SCORED_ROWS = 128  # The logits of a whole step would take gigabytes.


@dataclass
class StepResult:
    """What one step did for one request. Each forced token has one of its own."""

    request_id: str
    token_id: int | None = None
    """None while the prompt is still being read."""
    logprobs: dict[int, Logprob] | None = None
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    """For the prompt's next tokens, starting from its second."""
    hidden: torch.Tensor | None = None
    """Final hidden states of the positions computed for the first time, on the host."""
    finish_reason: str | None = None
    """It comes with the last token, or just after it for a sequence that `reads_last_token`."""
    activity: str = "decode"
    """"prefill" if the step computed several of its positions."""


@dataclass
class _Draws:
    sequences: list[Sequence]
    tokens: torch.Tensor
    logprobs: dict[Sequence, dict[int, Logprob]]


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        settings: EngineSettings,
        gpu_memory_utilization: float = 0.9,
        shaper: LogitShaper = shape_logits,
    ) -> None:
        self.decoder, self._shaper = decoder, shaper
        config = decoder.config
        context = min(settings.max_model_len or config.context_length, config.context_length)
        fast_paths.avoid_cudnn_attention(decoder.device)
        self.flash_kernel = kernel = find_kernel(decoder, settings.page_size)
        page_size = settings.page_size or (FLASH_PAGE_SIZE if kernel else _PAGE_SIZE)
        cache = allocate_cache(decoder, settings, context, page_size, gpu_memory_utilization)
        self._cache, num_pages = cache.pages, cache.pages.shape[1]
        self.max_model_len = min(context, num_pages * page_size)
        if self.max_model_len < context:
            logger.warning("The KV cache limits the context to %d tokens", self.max_model_len)
        self.graphs: DecodeGraphs | None = None
        if fast_paths.apply_to(decoder.device) and not settings.enforce_eager:
            limits = (settings.max_num_seqs, self.max_model_len)
            capture = partial(DecodeGraphs, decoder, self._cache, kernel, *limits)
            self.graphs = fast_paths.checked("Decoding by CUDA graphs", capture, decoder.device)
        kept_tokens = settings.prefix_cache_tokens
        if kept_tokens is None:
            on_cpu = decoder.device.type == "cpu"
            kept_tokens = _CPU_KEPT_TOKENS if on_cpu else num_pages * page_size
        self.scheduler = Scheduler(
            num_pages,
            page_size,
            settings.max_num_seqs,
            settings.max_num_batched_tokens,
            cache.max_cross_rows,
            kept_tokens // page_size if settings.enable_prefix_caching else None,
        )
        self._sequences: dict[str, Sequence] = {}

    def check_length(self, prompt_length: int) -> None:
        if prompt_length >= self.max_model_len:
            raise InputError(
                f"the prompt takes {prompt_length} tokens, which leaves no room for a reply "
                f"in a context of {self.max_model_len}"
            )

    def check_token_ids(self, name: str, token_ids: list[int], is_input: bool = False) -> None:
        size = self.decoder.config.vocab_size + is_input * self.decoder.config.input_only_tokens
        for token in token_ids:
            if not 0 <= token < size:
                raise InputError(f"{name} holds {token}, outside the vocabulary of {size} tokens")

    def check_sampling(self, params: SamplingParams) -> None:
        self.check_token_ids("stop_token_ids", params.stop_token_ids)
        self.check_token_ids("allowed_token_ids", params.allowed_token_ids or [])
        self.check_token_ids("logit_bias", list(params.logit_bias or ()))

    def add(self, sequence: Sequence) -> None:
        self._check_prompt(len(sequence.token_ids), sequence.token_ids, sequence.prompt_complete)
        self.check_sampling(sequence.sampling)
        if sequence.num_cross_rows > self.scheduler.max_cross_rows:
            raise InputError(
                f"its {len(sequence.cross_states)} image(s) take {sequence.num_cross_rows} rows of "
                f"cross-attention, and there is memory for {self.scheduler.max_cross_rows}"
            )
        self._sequences[sequence.request_id] = sequence
        self.scheduler.add(sequence)
        if sequence.prompt_complete:
            sequence.take_forced(self.max_model_len)

    def extend(
        self,
        request_id: str,
        token_ids: list[int],
        embeddings: torch.Tensor | None = None,
        *,
        last: bool,
    ) -> None:
        """Add the next piece of a prompt. `embeddings`, one row per token, replace the tokens'."""
        sequence = self._sequences[request_id]
        start = len(sequence.token_ids)
        self._check_prompt(start + len(token_ids), token_ids, last)
        if embeddings is not None:
            sequence.embeddings.append((start, embeddings))
        sequence.token_ids += token_ids
        sequence.prompt_complete = last
        if last and sequence.num_cached == len(sequence.token_ids):
            sequence.num_cached -= 1  # The last position runs again, this time for its logits.
        if last:
            sequence.take_forced(self.max_model_len)

    def _check_prompt(self, length: int, new_token_ids: list[int], complete: bool) -> None:
        if complete and not length:
            raise InputError("the prompt is empty")
        self.check_length(length)
        self.check_token_ids("the prompt", new_token_ids, is_input=True)

    def drop(self, request_id: str) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def hold(self, request_id: str, held: bool) -> None:
        if sequence := self._sequences.get(request_id):
            sequence.held = held

    def has_work(self) -> bool:
        return self.scheduler.has_work()

    @torch.inference_mode()
    def step(self) -> list[StepResult]:
        slices = packing_order(self.scheduler.schedule())
        if not slices:
            return []
        readback = Readback(self.decoder.device)
        try:
            hidden = self._forward(slices)
            draws = self._draw(slices, hidden, readback)
        except (RuntimeError, MemoryError) as error:
            num_tokens = sum(piece.length for piece in slices)
            if not is_out_of_memory(error) or num_tokens == 1:
                raise
            logger.warning("A step of %d tokens ran out of memory, and is halved", num_tokens)
            self.scheduler.shrink(num_tokens)
            return []
        starts = itertools.accumulate((piece.length for piece in slices), initial=0)
        by_sequence = {
            piece.sequence: self._record(piece, hidden, start - piece.start, readback)
            for piece, start in zip(slices, starts, strict=False)
        }
        readback.wait()
        for sequence, token in zip(draws.sequences, draws.tokens.tolist(), strict=True):
            result = by_sequence[sequence][-1]
            result.logprobs = draws.logprobs.get(sequence)
            self._accept(sequence, token, result)
        for piece in slices:
            if piece.sequence.is_cut and piece.end == len(piece.sequence.token_ids):
                by_sequence[piece.sequence][-1].finish_reason = "length"
                self.drop(piece.sequence.request_id)
        return [result for results in by_sequence.values() for result in results]

    def _forward(self, slices: list[Slice]) -> torch.Tensor:
        """Like `_draw`, it changes no sequence, so it can be run again."""
        decoder, embedded = self.decoder, embed(slices, self.decoder)
        cross = None
        if decoder.config.cross_layers:
            cross = plan_cross_attention(slices, decoder.device)
        if self.graphs and cross is None and (shape := self.graphs.shape_for(slices)):
            return self.graphs.run(shape, slices, embedded)
        attention: Attention
        if self.flash_kernel:
            attention = FlashAttention.of(self.flash_kernel, self._cache, slices)
        else:
            attention = PagedAttention(self._cache, slices)
        positions = upload(positions_of(slices, decoder), decoder.device)
        return decoder.forward(embedded, positions, attention, cross)

    def _draw(self, slices: list[Slice], hidden: torch.Tensor, readback: Readback) -> _Draws:
        ends = zip(slices, itertools.accumulate(piece.length for piece in slices), strict=True)
        rows = {piece.sequence: end - 1 for piece, end in ends if _reaches_draw(piece)}
        if not (sequences := list(rows)):
            return _Draws([], torch.empty(0), {})
        if len(rows) < sum(piece.length for piece in slices):
            hidden = hidden.index_select(0, upload(list(rows.values()), hidden.device))
        logits = self.decoder.logits(hidden)
        counts = {i: n for i, s in enumerate(sequences) if (n := s.sampling.logprobs) is not None}
        if counts:
            # Taken first: log-probabilities are the model's own, before penalties and temperature.
            scored = upload(list(counts), logits.device)
            scores = logits.index_select(0, scored).log_softmax(1)
        tokens, logprobs = sample(logits, sequences, self._shaper), {}
        for index, sequence in enumerate(sequences):
            if sequence.forced_ids:
                tokens[index].fill_(sequence.forced_ids[0])
        if counts:
            entries = top_logprobs(scores, tokens[scored], list(counts.values()), readback)
            logprobs = dict(zip((sequences[index] for index in counts), entries, strict=True))
        return _Draws(sequences, tokens if tokens.is_cpu else readback.copy(tokens), logprobs)

    def _record(
        self, piece: Slice, hidden: torch.Tensor, shift: int, readback: Readback
    ) -> list[StepResult]:
        """A result for each forced token that the slice reaches, and one for the rest of it.

        A position's row of `hidden` is `shift` further on.
        """
        sequence, results = piece.sequence, []
        params, activity = sequence.sampling, "prefill" if piece.length > 1 else "decode"

        def scored(start: int, end: int, count: int) -> list[dict[int, Logprob]]:
            """The entries of the tokens between these positions."""
            entries = []
            for first in range(start, end, _SCORED_ROWS):
                ids = sequence.token_ids[first : min(first + _SCORED_ROWS, end)]
                scores = self.decoder.logits(hidden.narrow(0, first - 1 + shift, len(ids)))
                tokens = upload(ids, hidden.device)
                entries += top_logprobs(scores.log_softmax(1), tokens, [count] * len(ids), readback)
            return entries

        def report(end: int) -> StepResult:
            """What was asked for of the positions before `end`, unless it went out already."""
            result, start = (
                StepResult(sequence.request_id, activity=activity),
                sequence.num_reported,
            )
            sequence.num_reported = max(start, end)
            wanted = end if sequence.hidden_from is None else max(start, sequence.hidden_from)
            if wanted < end:
                result.hidden = readback.copy(hidden[wanted + shift : end + shift])
            if params.prompt_logprobs is not None:
                until = min(end + 1, sequence.prompt_length)
                result.prompt_logprobs = scored(start + 1, until, params.prompt_logprobs)
            return result

        sequence.num_cached = piece.end
        if piece.length > 1:
            _check_finite(sequence, hidden[piece.end - 1 + shift], readback)
        first_forced = len(sequence.token_ids) - sequence.num_unannounced
        for position in range(first_forced, min(piece.end + 1, len(sequence.token_ids))):
            results.append(report(position))
            results[-1].token_id = sequence.token_ids[position]
            if params.logprobs is not None:
                (results[-1].logprobs,) = scored(position, position + 1, params.logprobs)
            sequence.num_unannounced -= 1
        return [*results, report(piece.end)]

    def _accept(self, sequence: Sequence, token: int, result: StepResult) -> None:
        if sequence.forced_ids:
            sequence.forced_ids.popleft()
        result.token_id = token
        result.finish_reason = sequence.finish_reason(token, self.max_model_len)
        sequence.append(token)
        if result.finish_reason and sequence.resumable:
            sequence.pause(drop_last=result.finish_reason == "stop")
        elif result.finish_reason == "length" and sequence.reads_last_token:
            sequence.is_cut, result.finish_reason = True, None
        elif result.finish_reason:
            self.drop(sequence.request_id)


def _check_finite(sequence: Sequence, last_state: torch.Tensor, readback: Readback) -> None:
    """A NaN gets through the causal mask, into earlier pages that other prompts may begin with."""
    is_finite = readback.copy(last_state.isfinite().all())

    def note() -> None:
        sequence.is_finite &= bool(is_finite)

    readback.then(note)


def _reaches_draw(piece: Slice) -> bool:
    sequence = piece.sequence
    return sequence.prompt_complete and not sequence.is_cut and piece.end == len(sequence.token_ids)
