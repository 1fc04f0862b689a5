"""Text to speak that arrives in pieces."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from omni_runtime.stage import Chunk

from ..speech.pieces import PART_ENDS
from ..speech.sentences import Sentences
from .reply import ReplySequence

_QUEUED_PARTS = 4


class Recital:
    """A talker that reads text gets each piece as it is. One that reads hidden states gets those
    of one sentence after another, each of which `read_aloud` makes a forced reply of its own.
    """

    def __init__(self, read_aloud: Callable[[str], ReplySequence | Chunk] | None) -> None:
        self._read_aloud, self._sentences = read_aloud, Sentences()
        self._parts: deque[tuple[Chunk, ReplySequence | None]] = deque()
        self._in_engine: Chunk | None = None
        self.is_held = False

    def receive(self, chunk: Chunk) -> None:
        if self._read_aloud is None:
            self._parts.append((chunk, None))
            return
        for sentence in self._sentences.feed(chunk.text, chunk.last):
            reading = (
                self._read_aloud(sentence.strip()) if any(map(str.isalnum, sentence)) else None
            )
            sequence = reading if isinstance(reading, ReplySequence) else None
            self._parts.append((Chunk(chunk.request_id, sentence), sequence))
        if chunk.last:
            self._parts.append((replace(chunk, text=""), None))

    @property
    def is_full(self) -> bool:
        return len(self._parts) >= _QUEUED_PARTS

    @property
    def can_go_on(self) -> bool:
        return bool(self._parts) and self._in_engine is None and not self.is_held

    def next_part(self) -> Chunk | ReplySequence:
        """A chunk to send, or a sequence whose chunks are to pass through `within`."""
        chunk, sequence = self._parts.popleft()
        if sequence is None:
            return chunk
        self._in_engine = chunk
        return sequence

    def within(self, chunk: Chunk) -> Chunk:
        """The text is the caller's, not the tokens', and no token was drawn."""
        assert self._in_engine is not None
        own = Chunk(chunk.request_id, token_ids=chunk.token_ids, tensors=chunk.tensors, draws=[])
        if chunk.last:
            own.text, self._in_engine = self._in_engine.text, None
            own.tensors[PART_ENDS] = np.array(True)
        return own
