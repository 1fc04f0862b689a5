"""One request's way through its recording: pieces are read side by side, and given out in order."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_runtime.media.voice_activity import RATE, VoiceDetector
from omni_runtime.stage import Chunk, Request, Segment, Transcript

from .drafts import Draft, Listener, Reading, listen, settle_languages
from .languages import WITHOUT_SPACES
from .pieces import next_piece
from .timing import segments_of
from .vocabulary import Vocabulary

_PIECES_AT_ONCE = 6
_LONG_ABOVE_S = 30


@dataclass(eq=False)
class Turn:
    """A stretch of the recording, up to the sample `end`."""

    end: int
    wanted: Reading | None = None
    """What its listener waits for, until the stage takes that on."""
    drafts: list[Draft] | None = None
    is_settled: bool = False
    _send: Callable[[Any], Reading] = field(init=False)

    def begin(self, listener: Listener) -> None:
        self._send, self.drafts = listener.send, None
        self.go_on(None)

    def go_on(self, draft: Draft | None) -> None:
        try:
            self.wanted = self._send(draft)
        except StopIteration as stop:
            self.drafts = stop.value


class Recording:
    """A chunk's draws say where it ends and in what state, so a replay goes on there."""

    def __init__(
        self,
        request: Request,
        samples: np.ndarray,
        language: str | None,
        opening: list[int],
        vocabulary: Vocabulary,
    ) -> None:
        self.request_id, self.opening = request.request_id, opening
        self.translate = bool(request.prompt and request.prompt.translate)
        self.is_long = len(samples) > _LONG_ABOVE_S * RATE
        self._samples, self._language = samples, language
        self._vocabulary, self._codes = vocabulary, [None, *(vocabulary.languages or ["en"])]
        self._cut_until, self._has_text, usual = request.forced_draws[-3:] or (0, 0, 0)
        self._usual = self._codes[usual]
        """The last language that it was sure of."""
        self._turns: deque[Turn] = deque()
        self.is_started = False

    @property
    def has_more(self) -> bool:
        """Whether `take` may find something to read."""
        has_room = len(self._turns) < _PIECES_AT_ONCE and self._cut_until < len(self._samples)
        return has_room or any(turn.wanted for turn in self._turns)

    def take(self, detector: VoiceDetector) -> tuple[Turn, Reading] | None:
        """None if the next seconds have no speech."""
        self.is_started = True
        if not any(turn.wanted for turn in self._turns):
            piece, self._cut_until = next_piece(self._samples, self._cut_until, detector)
            self._turns.append(turn := Turn(self._cut_until, drafts=[]))
            if piece:
                turn.begin(listen(piece, self._language))
        for turn in self._turns:
            if reading := turn.wanted:
                turn.wanted = None
                return turn, reading
        return None

    @property
    def is_done(self) -> bool:
        return not self._turns and self._cut_until >= len(self._samples)

    def chunk(self) -> Chunk | None:
        """What has been heard since the last, up to the first piece that is still being read."""
        text, position, token_ids = "", None, list[int]()
        segments: list[Segment] = []
        while self._turns and self._turns[0].drafts is not None:
            if not (turn := self._turns[0]).is_settled:
                turn.is_settled = True
                turn.begin(settle_languages(turn.drafts or [], self._usual))
                continue
            position = self._turns.popleft().end
            for draft in turn.drafts or ():
                self._usual = draft.language if draft.is_sure_of_language else self._usual
                spaces_words = self.translate or draft.language not in WITHOUT_SPACES
                for segment in segments_of(draft, self._vocabulary, spaces_words):
                    text += (" " if self._has_text and spaces_words else "") + segment.text
                    self._has_text = 1
                    segments.append(segment)
                    token_ids += segment.token_ids
        if self.is_done:
            position = len(self._samples)
        if position is None:
            return None
        return Chunk(
            self.request_id,
            text,
            token_ids,
            draws=[position, self._has_text, self._codes.index(self._usual)],
            transcript=Transcript(segments, len(self._samples) / RATE, position / RATE),
            finish_reason="stop" if self.is_done else None,
        )
