"""What the caller has of one output, so that a replay neither repeats nor changes it."""

import secrets
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ..errors import EngineGenerateError
from ..stage import Chunk, Mark, ToolCall

_DIFFERS = "its replay gave another text than was already delivered"


@dataclass
class _Written:
    """A text that a replay writes again: the reply's, its reasoning, or a call."""

    text: str = ""
    seen: int = 0
    """How far the current attempt has come."""

    def new_part(self, piece: str) -> str:
        old = self.text[self.seen : self.seen + len(piece)]
        if not piece.startswith(old):
            raise EngineGenerateError(_DIFFERS)
        self.seen += len(piece)
        self.text += piece[len(old) :]
        return piece[len(old) :]


@dataclass
class Delivered:
    tokens: int = 0
    samples: int = 0
    last_mark: Mark | None = None
    _texts: defaultdict[str | int, _Written] = field(default_factory=lambda: defaultdict(_Written))
    """The text, the reasoning, and by index each call's arguments."""
    _calls: dict[int, ToolCall] = field(default_factory=dict)
    """Each one's first piece."""
    _tokens_seen: int = 0
    """How far the current attempt has come."""
    _samples_seen: int = 0

    @property
    def text(self) -> str:
        return self._texts["text"].text

    def rewind(self) -> None:
        self._tokens_seen = self._samples_seen = 0
        for written in self._texts.values():
            written.seen = 0

    def new_part(self, chunk: Chunk) -> Chunk:
        """A replay may cut its chunks elsewhere, so they are compared by content, not by number."""
        chunk = self._new_words(chunk)
        old_tokens, old_samples = self.tokens - self._tokens_seen, self.samples - self._samples_seen
        self._tokens_seen += len(chunk.token_ids)
        self._samples_seen += 0 if chunk.audio is None else len(chunk.audio)
        if old_tokens or old_samples:
            chunk = replace(
                chunk,
                token_ids=chunk.token_ids[old_tokens:],
                logprobs=chunk.logprobs and chunk.logprobs[old_tokens:],
                audio=None if chunk.audio is None else chunk.audio[old_samples:],
            )
        if chunk.marks:
            marks = [mark for mark in chunk.marks if not self.last_mark or mark > self.last_mark]
            chunk = replace(chunk, marks=marks)
            self.last_mark = marks[-1] if marks else self.last_mark
        self.tokens = max(self.tokens, self._tokens_seen)
        self.samples = max(self.samples, self._samples_seen)
        return chunk

    def _new_words(self, chunk: Chunk) -> Chunk:
        text = self._texts["text"].new_part(chunk.text)
        reasoning = self._texts["reasoning"].new_part(chunk.reasoning)
        calls = [new for piece in chunk.tool_calls if (new := self._new_piece(piece))]
        if chunk.last and any(each.seen < len(each.text) for each in self._texts.values()):
            raise EngineGenerateError(_DIFFERS)
        if chunk.finish_reason == "stop" and self._calls:
            chunk = replace(chunk, finish_reason="tool_calls")
        if chunk.tool_calls or (text, reasoning) != (chunk.text, chunk.reasoning):
            chunk = replace(chunk, text=text, reasoning=reasoning, tool_calls=calls)
        return chunk

    def _new_piece(self, piece: ToolCall) -> ToolCall | None:
        """Ids are made here: they must outlive a stage, and differ between equal requests."""
        arguments = self._texts[piece.index].new_part(piece.arguments)
        if (first := self._calls.get(piece.index)) is None:
            self._calls[piece.index] = replace(piece, id=f"call_{secrets.token_hex(12)}")
            return self._calls[piece.index]
        if piece.name != first.name:
            raise EngineGenerateError(_DIFFERS)
        return replace(first, arguments=arguments) if arguments else None
