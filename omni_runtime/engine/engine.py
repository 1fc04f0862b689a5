"""Continuous batching: each step schedules, runs one packed forward pass, and samples."""

import itertools
import logging
from dataclasses import dataclass, field

import torch

from ..errors import ConfigError, InputError, is_out_of_memory
from ..stage import Logprob, SamplingParams
from .attention import PagedAttention, packing_order
from .cross_attention import plan_cross_attention
from .decoder import Decoder
from .memory import spare_bytes
from .sampler import LogitShaper, sample, shape_logits, top_logprobs
from .scheduler import Scheduler, Slice
from .sequence import Sequence
from .settings import EngineSettings

logger = logging.getLogger(__name__)

_CPU_KEPT_TOKENS = 8192  # A card's cache is allocated whole; a CPU's takes memory as it fills.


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
    """Final hidden states of the positions computed for the first time, if asked for."""
    finish_reason: str | None = None
    activity: str = "decode"
    """"prefill" if the step computed several of its positions."""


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
        page_shape = (settings.page_size, 2 * config.num_kv_heads, config.head_dim)
        page_bytes = (
            config.num_cached_layers * torch.Size(page_shape).numel() * decoder.dtype.itemsize
        )
        spare = spare_bytes(decoder.device, gpu_memory_utilization, decoder.weights.bytes_read)
        # Keys and values of cross-attention are kept beside the pages, and get the other half.
        budget = settings.kv_cache_memory_bytes or spare // (2 if config.cross_layers else 1)
        row_bytes = (
            len(config.cross_layers) * page_bytes // config.num_cached_layers // page_shape[0]
        )
        max_cross_rows = max(0, spare - budget) // row_bytes if row_bytes else 0
        useful_pages = settings.max_num_seqs * -(-context // settings.page_size)
        num_pages = min(budget // page_bytes, useful_pages)
        if num_pages < 1:
            raise ConfigError(
                f"the KV cache gets {max(budget, 0)} bytes beside "
                f"{decoder.weights.bytes_read / 2**30:.1f} GiB of weights, but one page takes "
                f"{page_bytes}; raise kv_cache_memory_bytes or gpu_memory_utilization, or choose "
                "a deploy_config made for this card"
            )
        self.max_model_len = min(context, num_pages * settings.page_size)
        if self.max_model_len < context:
            logger.warning("The KV cache limits the context to %d tokens", self.max_model_len)
        self._cache = torch.empty(
            (config.num_cached_layers, num_pages, *page_shape),
            dtype=decoder.dtype,
            device=decoder.device,
        )
        kept_tokens = settings.prefix_cache_tokens
        if kept_tokens is None:
            on_cpu = decoder.device.type == "cpu"
            kept_tokens = _CPU_KEPT_TOKENS if on_cpu else num_pages * settings.page_size
        self.scheduler = Scheduler(
            num_pages,
            settings.page_size,
            settings.max_num_seqs,
            settings.max_num_batched_tokens,
            max_cross_rows,
            kept_tokens // settings.page_size if settings.enable_prefix_caching else None,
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
        drawing = [piece for piece in slices if _reaches_draw(piece)]
        try:
            hidden, logits = self._forward(slices)
        except (RuntimeError, MemoryError) as error:
            num_tokens = sum(piece.length for piece in slices)
            if not is_out_of_memory(error) or num_tokens == 1:
                raise
            logger.warning("A step of %d tokens ran out of memory, and is halved", num_tokens)
            self.scheduler.shrink(num_tokens)
            return []
        by_sequence = {
            piece.sequence: self._record(piece, rows)
            for piece, rows in zip(slices, hidden.split([p.length for p in slices]), strict=True)
        }
        if logits is not None:
            self._sample(logits, [(p.sequence, by_sequence[p.sequence][-1]) for p in drawing])
        return [result for results in by_sequence.values() for result in results]

    def _forward(self, slices: list[Slice]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Hidden states, and the logits of the slices that reach a draw. It can be run again."""
        device, config = self.decoder.device, self.decoder.config
        if config.rope_sections:
            positions = [axes for p in slices for axes in p.sequence.three_axes(p.start, p.end)]
        else:
            positions = [[position] for p in slices for position in range(p.start, p.end)]
        hidden = self.decoder.forward(
            self._embed(slices),
            torch.tensor(positions, device=device),
            PagedAttention(self._cache, slices),
            plan_cross_attention(slices, device) if config.cross_layers else None,
        )
        ends = itertools.accumulate(piece.length for piece in slices)
        rows = [end - 1 for end, piece in zip(ends, slices, strict=True) if _reaches_draw(piece)]
        return hidden, self.decoder.logits(hidden[rows]) if rows else None

    def _embed(self, slices: list[Slice]) -> torch.Tensor:
        ids = [token for p in slices for token in p.sequence.token_ids[p.start : p.end]]
        rows = self.decoder.embed(torch.tensor(ids, device=self.decoder.device))
        row = 0
        for piece in slices:
            shift = row - piece.start
            for position, given in piece.sequence.embeddings:
                start, end = max(position, piece.start), min(position + len(given), piece.end)
                if start < end:
                    rows[start + shift : end + shift] = given[start - position : end - position]
            if added := piece.sequence.added_rows:
                first = piece.sequence.prompt_length
                for position in range(max(first, piece.start), piece.end):
                    rows[position + shift] += added[min(position - first, len(added) - 1)]
            row += piece.length
        return rows

    def _record(self, piece: Slice, hidden: torch.Tensor) -> list[StepResult]:
        """A result for each forced token that the slice reaches, and one for the rest of it."""
        sequence, results = piece.sequence, []
        sequence.num_cached = piece.end
        first_forced = len(sequence.token_ids) - sequence.num_unannounced
        for position in range(first_forced, min(piece.end + 1, len(sequence.token_ids))):
            result = self._report(piece, hidden, position)
            result.token_id = token = sequence.token_ids[position]
            if (count := sequence.sampling.logprobs) is not None:
                logits = self.decoder.logits(hidden[None, position - 1 - piece.start])
                result.logprobs = top_logprobs(logits[0].log_softmax(0), token, count)
            sequence.num_unannounced -= 1
            results.append(result)
        return [*results, self._report(piece, hidden, piece.end)]

    def _report(self, piece: Slice, hidden: torch.Tensor, end: int) -> StepResult:
        """What was asked for of the positions before `end`, unless it went out already."""
        sequence, first_new = piece.sequence, piece.sequence.num_reported
        activity = "prefill" if piece.length > 1 else "decode"
        result = StepResult(sequence.request_id, activity=activity)
        if end <= first_new:
            return result
        sequence.num_reported, hidden = end, hidden[: end - piece.start]
        count = sequence.sampling.prompt_logprobs
        if sequence.hidden_from is not None and end > sequence.hidden_from:
            result.hidden = hidden[max(first_new, sequence.hidden_from) - piece.start :].clone()
        if count is not None and first_new < sequence.prompt_length:
            targets = sequence.token_ids[first_new + 1 : min(end + 1, sequence.prompt_length)]
            scores = self.decoder.logits(hidden[first_new - piece.start :]).log_softmax(1)
            result.prompt_logprobs = [
                top_logprobs(scores[index], token, count) for index, token in enumerate(targets)
            ]
        return result

    def _sample(self, logits: torch.Tensor, ready: list[tuple[Sequence, StepResult]]) -> None:
        sequences = [sequence for sequence, _ in ready]
        # Taken first: log-probabilities are the model's own, before penalties and temperature.
        raw = {
            index: logits[index].log_softmax(0)
            for index, sequence in enumerate(sequences)
            if sequence.sampling.logprobs is not None
        }
        for index, drawn in enumerate(sample(logits, sequences, self._shaper)):
            sequence, result = ready[index]
            params = sequence.sampling
            token = sequence.forced_ids.popleft() if sequence.forced_ids else drawn
            result.token_id = token
            result.finish_reason = sequence.finish_reason(token, self.max_model_len)
            sequence.append(token)
            if params.logprobs is not None:
                result.logprobs = top_logprobs(raw[index], token, params.logprobs)
            if result.finish_reason and sequence.resumable:
                sequence.pause(drop_last=result.finish_reason == "stop")
            elif result.finish_reason:
                self.drop(sequence.request_id)


def _reaches_draw(piece: Slice) -> bool:
    return piece.sequence.prompt_complete and piece.end == len(piece.sequence.token_ids)
