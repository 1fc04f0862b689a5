"""What chat, responses and completions share, from a reply's deltas to what a client is told."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...request.outputs import CompletionOutput, OmniRequestOutput
from ...request.tools import ToolCall, join_calls
from ...stage import Logprob
from .endings import ending

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


@dataclass(frozen=True)
class Words:
    kind: Literal["reasoning", "text"]
    text: str


@dataclass(frozen=True)
class CallPiece:
    call: ToolCall
    is_first: bool


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray
    is_last: bool


Piece = Words | CallPiece | Sound


class Choice:
    """One reply, as far as it has come."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.finals: list[OmniRequestOutput] = []
        self.heard: list[str] = []
        self.num_reasoning_tokens = self._num_tokens = 0
        self._words: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._call_pieces: list[ToolCall] = []

    def take(self, delta: OmniRequestOutput) -> list[Piece]:
        """One for each event: some clients read only one thing of an event."""
        if delta.finished:
            self.finals.append(delta)
        self.heard = delta.heard or self.heard
        if (audio := delta.audio) is not None:
            return [Sound(audio.numpy(), delta.finished)] if len(audio) or delta.finished else []
        self._num_tokens += len(delta.outputs[0].token_ids)
        if delta.reasoning:
            self.num_reasoning_tokens = self._num_tokens
        return list(self._written(delta))

    def _written(self, delta: OmniRequestOutput) -> Iterator[Piece]:
        for words in (Words("reasoning", delta.reasoning), Words("text", delta.text)):
            if words.text:
                self._words[words.kind].append(words.text)
                yield words
        for call in delta.tool_calls:
            is_first = not self._call_pieces or self._call_pieces[-1].index != call.index
            self._call_pieces.append(call)
            yield CallPiece(call, is_first)

    @property
    def text(self) -> str:
        return "".join(self._words["text"])

    @property
    def reasoning(self) -> str:
        return "".join(self._words["reasoning"])

    @property
    def calls(self) -> list[ToolCall]:
        return join_calls(self._call_pieces)

    @property
    def ending(self) -> dict[str, Any]:
        return ending(self.finals)


@dataclass(frozen=True)
class Usage:
    read: int
    cached: int
    written: int
    reasoning: int

    @classmethod
    def of(cls, choices: Sequence[Choice], per_prompt: int = 1) -> "Usage":
        """A prompt counts once, however many replies it has."""
        lasts = [choice.finals[-1] for choice in choices]
        return cls(
            sum(last.metrics["num_tokens_in"] for last in lasts[::per_prompt]),
            sum(last.num_cached_tokens for last in lasts[::per_prompt]),
            sum(last.metrics["num_tokens_out"] for last in lasts),
            sum(choice.num_reasoning_tokens for choice in choices),
        )

    def of_completion(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.read,
            "completion_tokens": self.written,
            "total_tokens": self.read + self.written,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }

    def of_response(self) -> dict[str, Any]:
        return {
            "input_tokens": self.read,
            "output_tokens": self.written,
            "total_tokens": self.read + self.written,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
        }


def logprobs_of(
    part: CompletionOutput, num_best: int | None, unknown_bytes: Any = None
) -> list[dict[str, Any]]:
    """For each token. A token that is part of a character has `unknown_bytes`."""
    if num_best is None or not part.logprobs:
        return []

    def described(entry: Logprob) -> dict[str, Any]:
        token = entry.decoded_token or ""
        encoded = unknown_bytes if "\ufffd" in token else list(token.encode())
        return {"token": token, "logprob": max(entry.logprob, _LOWEST_LOGPROB), "bytes": encoded}

    listed = []
    for token, entries in zip(part.token_ids, part.logprobs, strict=True):
        best = sorted(entries.values(), key=lambda entry: entry.rank)[:num_best]
        listed.append(described(entries[token]) | {"top_logprobs": list(map(described, best))})
    return listed
