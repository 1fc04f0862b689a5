"""One reading of a piece, the checks on it, and what is tried when it fails them."""

import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from omni_runtime.media.voice_activity import FRAME_SAMPLES, RATE

from .encoder import ROW_SAMPLES
from .pieces import Piece

# Whisper's makers use these three.
MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
_LONGEST_UNHEARD_S = 1.2
_TEMPERATURES = (0.4, 0.8)
_SURE_OF_LANGUAGE = 0.8
_MAY_BE_MIXED_BELOW, _MAY_BE_MIXED_FROM_S = 0.95, 6


@dataclass(frozen=True)
class Reading:
    """How a piece is to be read."""

    piece: Piece
    language: str | None
    """None is to be detected."""
    is_padded: bool = False
    """Whether all of the window's silence is computed, which takes several times as long."""
    temperature: float = 0.0


@dataclass(frozen=True)
class Draft:
    reading: Reading
    language: str
    language_prob: float
    no_speech_prob: float
    token_ids: list[int]
    """Text and times."""
    text: str
    logprobs: np.ndarray
    """For each token of text. So is the next."""
    gaze: np.ndarray
    """`[tokens, rows]`: where the model looked as it wrote each."""
    is_cut: bool

    @property
    def avg_logprob(self) -> float:
        return float(self.logprobs.sum()) / (len(self.logprobs) + 1)

    @property
    def loops(self) -> bool:
        return self.is_cut or compression_ratio(self.text) > MOST_COMPRESSION

    @property
    def longest_unheard_s(self) -> float:
        """The most speech that lies between two places where the model looked."""
        speech_before = np.append(0, self.reading.piece.speech.cumsum())
        looked = np.sort(self.gaze.argmax(1)) * ROW_SAMPLES // FRAME_SAMPLES
        marks = speech_before[np.minimum([0, *looked, len(speech_before)], len(speech_before) - 1)]
        return float(np.diff(marks).max()) * FRAME_SAMPLES / RATE

    @property
    def is_whole(self) -> bool:
        return not self.loops and self.longest_unheard_s <= _LONGEST_UNHEARD_S

    @property
    def is_likely(self) -> bool:
        return self.avg_logprob >= _LEAST_LOGPROB

    @property
    def is_sure_of_language(self) -> bool:
        return bool(self.reading.language) or self.language_prob >= _SURE_OF_LANGUAGE

    @property
    def may_be_mixed(self) -> bool:
        """Whether it may hold a second language, which Whisper would translate or garble."""
        is_doubtful = not self.reading.language and self.language_prob < _MAY_BE_MIXED_BELOW
        return is_doubtful and self.reading.piece.speech_seconds >= _MAY_BE_MIXED_FROM_S

    @property
    def is_no_speech(self) -> bool:
        return self.no_speech_prob > _MOST_NO_SPEECH and not (self.is_likely and self.is_whole)


def compression_ratio(text: str) -> float:
    return len(data := text.encode()) / len(zlib.compress(data))


Listener = Generator[Reading, Draft, list[Draft]]
"""Yields each reading that it wants, is sent its draft, and returns the drafts that it keeps."""


def listen(piece: Piece, language: str | None) -> Listener:
    first = yield Reading(piece, language)
    if (not first.is_whole or first.may_be_mixed) and (halves := piece.halves()):
        parts = (yield from listen(halves[0], language)) + (yield from listen(halves[1], language))
        languages = {part.language for part in parts if part.is_sure_of_language}
        if not first.is_whole or languages - {first.language}:
            return parts
    if first.is_whole and first.is_likely:
        return [first]
    drafts = [first, (yield Reading(piece, language, is_padded=True))]
    if drafts[-1].is_no_speech:
        return []
    for temperature in _TEMPERATURES:
        if all(draft.loops for draft in drafts):
            drafts.append((yield replace(drafts[-1].reading, temperature=temperature)))
    best = max(drafts, key=lambda draft: (not draft.loops, draft.is_whole, draft.avg_logprob))
    return [best]


def settle_languages(drafts: list[Draft], usual: str | None) -> Listener:
    """A few words, or an accent, are easily taken for another language than the one before."""
    settled = []
    for draft in drafts:
        if draft.is_sure_of_language or usual in (None, draft.language):
            usual = draft.language if draft.is_sure_of_language else usual
            settled.append(draft)
        else:
            settled += yield from listen(draft.reading.piece, usual)
    return settled
