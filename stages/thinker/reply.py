"""One reply of the thinker: the engine's results, turned into chunks."""

from bisect import bisect_left
from dataclasses import dataclass

import torch

from omni_runtime.engine.reports import StepResult
from omni_runtime.engine.sampling.detokenizer import Detokenizer
from omni_runtime.engine.sequence import Sequence
from omni_runtime.request.tools import join_calls
from omni_runtime.stage import Chunk, Logprob

from ..families.family import Family
from .tools.parser import Parsed, ReplyParser


@dataclass(eq=False, kw_only=True)
class ReplySequence(Sequence):
    parser: ReplyParser


class Reply:
    def __init__(self, sequence: ReplySequence, family: Family, spoken: bool) -> None:
        self._sequence, self._family, self._parser = sequence, family, sequence.parser
        self._detokenizer = Detokenizer(family.tokenizer.decode, sequence.sampling)
        self._hand_over = family.hand_over(sequence) if spoken else None
        sequence.reads_last_token = self._hand_over is not None  # Or it would not be spoken.
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self._hidden: list[torch.Tensor] = []
        self._text_ended = False
        self._skips_space = family.is_space_next(sequence.token_ids[: sequence.prompt_length])
        self._characters_shown = self._num_tokens = 0
        self._token_starts: list[int] = []
        """Where each sampled token after the reasoning begins in the text."""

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
        if not self._num_tokens:
            chunk.prompt_token_ids = sequence.token_ids[: sequence.prompt_length]
            chunk.num_cached_tokens = min(sequence.num_reused, sequence.prompt_length)
            if sequence.sampling.prompt_logprobs is not None:
                chunk.prompt_logprobs = self._prompt_logprobs
        if result.logprobs is not None:
            chunk.logprobs = [self._spelled(result.logprobs)]
        had_called = self._parser.has_called
        if result.token_id is not None:
            self._write(chunk, result.token_id)
        elif chunk.last:
            self._take(chunk, self._parser.feed("", last=True))
        chunk.flush = self._parser.has_called and not had_called
        if chunk.last or chunk.flush or self._text_ended:
            chunk.text += self._detokenizer.flush()
        self._characters_shown += len(chunk.text)
        if self._skips_space:
            is_exact = sequence.sampling.structured_outputs is not None
            text = chunk.text
            chunk.text = text.removeprefix(" ") if is_exact else text.lstrip()
            self._skips_space = not (text if is_exact else chunk.text)
        hidden, self._hidden = self._hidden, []
        if self._hand_over is not None and not had_called:  # The speech ends where a call begins.
            ending = "stop" if chunk.flush else chunk.finish_reason
            chunk.tensors = self._hand_over.advance(hidden, self._shown(), ending)
        return chunk

    def _write(self, chunk: Chunk, token: int) -> None:
        params, detokenizer = self._sequence.sampling, self._detokenizer
        chunk.token_ids.append(token)
        self._num_tokens += 1
        self._token_starts.append(self._characters_shown + self._num_held)
        if params.skip_special_tokens and not params.ignore_eos:
            self._text_ended |= token in self._family.text_end_token_ids
        is_stop_token = chunk.finish_reason == "stop"
        if is_stop_token and token in params.stop_token_ids:
            chunk.stop_reason = token
        is_text = not self._text_ended and (not is_stop_token or params.include_stop_str_in_output)
        characters = ""
        if params.detokenize and is_text:
            characters = self._parser.tags.with_sign(token, detokenizer.characters(token))
        self._take(chunk, self._parser.feed(characters, chunk.last or self._text_ended))
        if self._parser.is_before_text:
            self._token_starts.clear()
        if chunk.finish_reason == "stop" and (grammar := self._sequence.grammar):
            written = self._sequence.sampled_ids[: self._num_tokens - (not is_text)]
            if not grammar.is_whole(written, detokenizer.cut_off):
                chunk.finish_reason = "length"

    def _take(self, chunk: Chunk, parsed: Parsed) -> None:
        """Stop strings count only in the text."""
        chunk.text, chunk.reasoning = self._detokenizer.release(parsed.text), parsed.reasoning
        if (stop := self._detokenizer.stop_string) is None:
            chunk.tool_calls = join_calls(parsed.calls)
        else:
            chunk.finish_reason, chunk.stop_reason = "stop", stop

    @property
    def _num_held(self) -> int:
        return self._detokenizer.num_held + self._parser.num_held

    def _shown(self) -> range:
        """The text's positions, up to a token that may be all part of a stop string or a call."""
        count = len(self._token_starts)
        start = self._sequence.prompt_length + self._num_tokens - count
        if self._num_held or self._detokenizer.stop_string is not None or self._parser.has_called:
            count = bisect_left(self._token_starts, self._characters_shown)
        return range(start, start + count)

    def _spelled(self, entries: dict[int, Logprob]) -> dict[int, Logprob]:
        for token, entry in entries.items():
            entry.decoded_token = self._family.tokenizer.decode([token], False)
        return entries
