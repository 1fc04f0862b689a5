"""What the caller has of one output, so that a replay neither repeats nor changes it."""

from dataclasses import dataclass, replace

from ..errors import EngineGenerateError
from ..stage import Chunk, Mark


@dataclass
class Delivered:
    text: str = ""
    tokens: int = 0
    samples: int = 0
    last_mark: Mark | None = None
    _text_seen: int = 0
    """How far the current attempt has come."""
    _tokens_seen: int = 0
    _samples_seen: int = 0

    def rewind(self) -> None:
        self._text_seen = self._tokens_seen = self._samples_seen = 0

    def new_part(self, chunk: Chunk) -> Chunk:
        """A replay may cut its chunks elsewhere, so they are compared by content, not by number."""
        old_text = self.text[self._text_seen : self._text_seen + len(chunk.text)]
        old_tokens, old_samples = self.tokens - self._tokens_seen, self.samples - self._samples_seen
        self._text_seen += len(chunk.text)
        self._tokens_seen += len(chunk.token_ids)
        self._samples_seen += 0 if chunk.audio is None else len(chunk.audio)
        if not chunk.text.startswith(old_text) or (chunk.last and self._text_seen < len(self.text)):
            raise EngineGenerateError("its replay gave another text than was already delivered")
        if old_text or old_tokens or old_samples:
            chunk = replace(
                chunk,
                text=chunk.text[len(old_text) :],
                token_ids=chunk.token_ids[old_tokens:],
                logprobs=chunk.logprobs and chunk.logprobs[old_tokens:],
                audio=None if chunk.audio is None else chunk.audio[old_samples:],
            )
        if chunk.marks:
            marks = [mark for mark in chunk.marks if not self.last_mark or mark > self.last_mark]
            chunk, self.last_mark = replace(chunk, marks=marks), (marks or [self.last_mark])[-1]
        self.text += chunk.text
        self.tokens = max(self.tokens, self._tokens_seen)
        self.samples = max(self.samples, self._samples_seen)
        return chunk
