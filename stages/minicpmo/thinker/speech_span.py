"""The thinker's side of the hand-over: the spoken tokens, each with its hidden state."""

import math
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from omni_runtime.engine.sequence import Sequence

from ...families.family import HandOver
from ...speech.pieces import pause_between
from ..script import CUT_OFF, END

_TOKENS_OF_CONTEXT = 8


class SpeechSpan(HandOver):
    """The span runs from `<|tts_bos|>` to `<|tts_eos|>`, or else to the reply's last token.

    A token's state is the one for which it is the input. It is sent once the next token is known
    to be spoken too, or the span has ended, so the last one always comes marked as the last.
    """

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self._token_ids, self._tokenizer = sequence.token_ids, tokenizer
        self._opener, self._closer, turn = map(
            tokenizer.token_to_id, ("<|tts_bos|>", "<|tts_eos|>", "<|im_start|>")
        )
        prompt = self._token_ids[: sequence.prompt_length]
        marks = [position for position, token in enumerate(prompt) if token in (self._opener, turn)]
        # Without an opener in this turn, the whole reply is spoken, unless it writes one itself.
        self._opened = bool(marks) and prompt[marks[-1]] == self._opener
        sequence.hidden_from = start = marks[-1] + 1 if self._opened else len(prompt)
        self._unsent = self._unread = self._next_state = start
        self._states: dict[int, torch.Tensor] = {}
        self._prompt_length, self._ended = len(prompt), False
        self._closable_until = len(prompt) if sequence.sampling.ignore_eos else math.inf

    def advance(
        self, hidden: list[torch.Tensor], shown: range, finish_reason: str | None
    ) -> dict[str, Any]:
        if self._ended:
            return {}
        self._states.update(enumerate(hidden, self._next_state))
        self._next_state += len(hidden)
        tensors: dict[str, Any] = {}
        # Forced tokens are in the list ahead of their turn.
        ids, length, closing = self._token_ids, self._next_state + 1, None
        if finish_reason == "length":  # The last token's state came too, and no token after it.
            length -= 1
        end = shown.stop - 1 if self._opened else 0
        if finish_reason:
            end = min(shown.stop, self._next_state)
            closing = END if finish_reason == "stop" else CUT_OFF
        for position in range(self._unread, length):
            if ids[position] == self._opener:
                self._opened, self._unsent = True, position + 1
                tensors["restart"] = np.array(True)
            elif ids[position] == self._closer and position < self._closable_until:
                end, closing = position, END
                break
        if shown.start > self._prompt_length:  # It has been reasoning.
            for position in range(self._unsent, min(shown.start, self._next_state)):
                del self._states[position]
                self._unsent += 1
        self._unread, self._ended = length, closing is not None
        if positions := range(self._unsent, end):
            self._unsent = end
            pauses = [self._pause_after(position) for position in positions]
            tensors["token_ids"] = np.array(ids[positions.start : end])
            tensors["hidden"] = torch.stack([self._states.pop(position) for position in positions])
            tensors["places"] = np.array(positions) - self._prompt_length
            tensors["pauses"] = np.array([*pauses[:-1], closing or pauses[-1]], np.int8)
        return tensors

    def _pause_after(self, position: int) -> int:
        before = self._token_ids[max(position + 1 - _TOKENS_OF_CONTEXT, 0) : position + 1]
        after = self._token_ids[position + 1 : position + 2]
        return pause_between(self._tokenizer.decode(before), self._tokenizer.decode(after))
