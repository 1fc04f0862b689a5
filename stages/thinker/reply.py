"""One reply of the thinker: the engine's results, turned into chunks."""

from bisect import bisect_left

import torch

from omni_runtime.engine.reports import StepResult
from omni_runtime.engine.sampling.detokenizer import Detokenizer
from omni_runtime.engine.sequence import Sequence
from omni_runtime.stage import Chunk, Logprob

from ..families.family import Family


class Reply:
    def __init__(self, sequence: Sequence, family: Family, spoken: bool) -> None:
        self._sequence, self._family = sequence, family
        self._detokenizer = Detokenizer(family.tokenizer.decode, sequence.sampling)
        self._hand_over = family.hand_over(sequence) if spoken else None
        sequence.reads_last_token = self._hand_over is not None  # Or it would not be spoken.
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self._hidden: list[torch.Tensor] = []
        self._text_ended = False
        self._skips_space = family.is_space_next(sequence.token_ids)
        self._characters_shown = 0
        self._token_starts: list[int] = []
        """Where each sampled token begins in the text."""

    def advance(self, result: StepResult) -> Chunk | None:
        """None while the prompt is still being read."""
        self._prompt_logprobs += map(self._spelled, result.prompt_logprobs)
        if result.hidden is not None:
            self._hidden += result.hidden.unbind()
        if result.token_id is None and result.finish_reason is None:
            return None
        sequence = self._sequence
        chunk = Chunk(result.request_id, finish_reason=result.finish_reason)
        if result.finish_reason == "length" and sequence.is_looping:
            chunk.stop_reason = "repetition"
        if not self._token_starts:
            chunk.prompt_token_ids = sequence.token_ids[: sequence.prompt_length]
            chunk.num_cached_tokens = min(sequence.num_reused, sequence.prompt_length)
            if sequence.sampling.prompt_logprobs is not None:
                chunk.prompt_logprobs = self._prompt_logprobs
        if result.logprobs is not None:
            chunk.logprobs = [self._spelled(result.logprobs)]
        if result.token_id is not None:
            self._write(chunk, result.token_id)
        if chunk.last or self._text_ended:
            chunk.text += self._detokenizer.flush()
        self._characters_shown += len(chunk.text)
        if self._skips_space:
            is_exact = sequence.sampling.structured_outputs is not None
            text = chunk.text
            chunk.text = text.removeprefix(" ") if is_exact else text.lstrip()
            self._skips_space = not (text if is_exact else chunk.text)
        if self._hand_over is not None:
            hidden, self._hidden = self._hidden, []
            chunk.tensors = self._hand_over.advance(hidden, self._num_shown(), chunk.finish_reason)
        return chunk

    def _write(self, chunk: Chunk, token: int) -> None:
        params, detokenizer = self._sequence.sampling, self._detokenizer
        chunk.token_ids.append(token)
        self._token_starts.append(self._characters_shown + detokenizer.num_held)
        if params.skip_special_tokens and not params.ignore_eos:
            self._text_ended |= token in self._family.text_end_token_ids
        is_stop_token = chunk.finish_reason == "stop"
        if is_stop_token and token in params.stop_token_ids:
            chunk.stop_reason = token
        is_text = not self._text_ended and (not is_stop_token or params.include_stop_str_in_output)
        if params.detokenize and is_text:
            chunk.text = detokenizer.push(token)
        if detokenizer.stop_string is not None:
            chunk.finish_reason, chunk.stop_reason = "stop", detokenizer.stop_string
        if chunk.finish_reason == "stop" and (grammar := self._sequence.grammar):
            written = self._sequence.sampled_ids[: len(self._token_starts) - (not is_text)]
            if not grammar.is_whole(written, detokenizer.cut_off):
                chunk.finish_reason = "length"

    def _num_shown(self) -> int:
        """The position of the first token that is, or may be, all part of a stop string."""
        if self._detokenizer.num_held or self._detokenizer.stop_string is not None:
            shown = bisect_left(self._token_starts, self._characters_shown)
            return self._sequence.prompt_length + shown
        return self._sequence.prompt_length + len(self._token_starts)

    def _spelled(self, entries: dict[int, Logprob]) -> dict[int, Logprob]:
        for token, entry in entries.items():
            entry.decoded_token = self._family.tokenizer.decode([token], False)
        return entries
