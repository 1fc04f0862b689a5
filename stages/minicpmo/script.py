"""Cuts the spoken tokens into the talker's turns. The cuts depend on the tokens alone."""

from dataclasses import dataclass

import torch

from ..speech.pieces import Pause

END, CUT_OFF = Pause.SENTENCE + 1, Pause.SENTENCE + 2
"""The pause after a reply's last token: it came to its end, or to the thinker's length limit."""

_GROUP_TOKENS = 10  # The model was trained with this.
# Speech takes about 8 codes a token, and numbers read aloud about 12.
_CODES_PER_TOKEN = 20
_MIN_CODES = 256


@dataclass(frozen=True)
class SpokenToken:
    token_id: int
    hidden: torch.Tensor
    pause: int
    characters: int = 0
    """Of the reply's text, up to this token's end."""


@dataclass(frozen=True)
class Turn:
    """Text that the talker reads, and then speaks until it ends the turn itself."""

    tokens: list[SpokenToken]
    closes: bool
    """It ends with the end-of-text row, and the next turn starts on an empty context."""

    @property
    def code_budget(self) -> int:
        return max(_MIN_CODES, _CODES_PER_TOKEN * len(self.tokens))


class Script:
    """A turn is the whole reply, or as many of its sentences as the context can speak.

    If `interleaved`, a turn is ten tokens, and turns share a context until it is due to be closed.
    """

    def __init__(self, context_length: int, interleaved: bool) -> None:
        self._capacity = max(1, (context_length - 2) // (1 + _CODES_PER_TOKEN))
        self._interleaved = interleaved
        self._tokens: list[SpokenToken] = []
        self._in_context = 0

    def restart(self) -> None:
        self._tokens.clear()

    def add(self, token: SpokenToken) -> list[Turn]:
        self._tokens.append(token)
        turns = self._next_group(token.pause) if self._interleaved else self._next_sentences()
        return turns + self.finish() if token.pause >= END else turns

    def finish(self) -> list[Turn]:
        return [self._take(len(self._tokens), closes=True)] if self._tokens else []

    def _next_sentences(self) -> list[Turn]:
        if len(self._tokens) <= self._capacity:
            return []
        best = max(range(self._capacity), key=lambda index: (self._tokens[index].pause, index))
        return [self._take(best + 1, closes=True)]

    def _next_group(self, pause: int) -> list[Turn]:
        self._in_context += 1
        fullness = self._in_context / self._capacity
        needed = END if fullness < 1 else Pause.SENTENCE if fullness < 1.5 else Pause.WORD
        closes = pause >= needed and pause != CUT_OFF
        if closes or pause == CUT_OFF or len(self._tokens) == _GROUP_TOKENS:
            return [self._take(len(self._tokens), closes)]
        return []

    def _take(self, count: int, closes: bool) -> Turn:
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        if closes:
            self._in_context = 0
        return Turn(taken, closes)
