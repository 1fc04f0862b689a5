"""One reading of a piece, the checks on it, and what is tried when it fails them."""

import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from omni_runtime.media.voice_activity import FRAME_SAMPLES

from .encoder import ROW_SAMPLES
from .pieces import Piece

# Whisper's makers use these three.
MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
_LONGEST_TOKEN_ROWS = 65  # 1.3 s. In read speech the longest take 1 s.
_STRETCH_ROWS, _LEAST_SHARE = 40, 0.2  # Each 0.8 s gets this share of the usual attention.
_TEMPERATURES = (0.4, 0.8)
_SURE_OF_LANGUAGE, _FLUENT_LOGPROB, _CLEAR_GAIN = 0.8, -0.7, 0.1
_MAY_BE_MIXED_BELOW, _MAY_BE_MIXED_FROM_S = 0.95, 6


@dataclass(frozen=True)
class Reading:
    """How a piece is to be read."""

    piece: Piece
    language: str | None
    """None is to be detected."""
    in_full: bool = False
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
    """For each token of text. So are the next two."""
    has_letters: np.ndarray
    gaze: np.ndarray
    """`[tokens, rows]`: where the model looked as it wrote each."""
    is_cut: bool

    @property
    def avg_logprob(self) -> float:
        return float(self.logprobs.sum()) / (len(self.logprobs) + 1)

    @property
    def likely_tokens(self) -> float:
        """How many of its tokens with letters the model expects to be right."""
        return float(np.exp(self.logprobs[self.has_letters]).sum())

    @property
    def loops(self) -> bool:
        return self.is_cut or compression_ratio(self.text) > MOST_COMPRESSION

    @cached_property
    def skips_speech(self) -> bool:
        """Whether some of the speech got no word, or was hardly looked at."""
        speech, rows = self.reading.piece.speech, np.arange(self.gaze.shape[1])
        is_spoken = speech[np.minimum(rows * ROW_SAMPLES // FRAME_SAMPLES, len(speech) - 1)]
        looks = self.gaze[self.has_letters][:, is_spoken]
        if looks.shape[1] < _STRETCH_ROWS or not len(looks):
            return looks.shape[1] >= _STRETCH_ROWS
        if np.diff(first_rows(looks), append=looks.shape[1]).max() > _LONGEST_TOKEN_ROWS:
            return True
        attention = (looks / np.maximum(looks.sum(1, keepdims=True), 1e-9)).sum(0)
        by_stretch = np.convolve(attention, np.ones(_STRETCH_ROWS), "valid")
        return bool(by_stretch.min() < _LEAST_SHARE * np.median(by_stretch))

    @property
    def is_whole(self) -> bool:
        return not (self.loops or self.skips_speech)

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


def first_rows(gaze: np.ndarray) -> np.ndarray:
    """Where each token begins on the best path through `[tokens, rows]`. Each gets some rows."""
    repeats = -(-len(gaze) // gaze.shape[1])
    scores = (gaze / np.maximum(np.linalg.norm(gaze, axis=0), 1e-9)).repeat(repeats, 1)
    totals = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    rows, began = np.arange(scores.shape[1]), np.zeros(totals.shape, np.intp)
    best = np.append(0, np.full(len(rows), -np.inf))  # By how many rows the tokens so far take.
    for token, total in enumerate(totals):
        peak = np.maximum.accumulate(entering := (best - total)[:-1])
        began[token, 1:] = np.maximum.accumulate(np.where(entering == peak, rows, 0))
        best = np.append(-np.inf, peak + total[1:])
    starts, row = np.zeros(len(scores), np.intp), len(rows)
    for token in reversed(range(len(scores))):
        row = starts[token] = began[token, row]
    return starts // repeats


def compression_ratio(text: str) -> float:
    """Of a byte for each character. In UTF-8, ordinary Tamil would pass for a loop."""
    data = bytes(ord(character) % 256 for character in text)
    return len(data) / len(zlib.compress(data))


Listener = Generator[Reading, Draft, list[Draft]]
"""Yields each reading that it wants, is sent its draft, and returns the drafts that it keeps."""


def listen(piece: Piece, language: str | None) -> Listener:
    """What fails is read again in halves, or else with the whole window, and then by chance."""
    first = yield Reading(piece, language)
    if (not first.is_whole or first.may_be_mixed) and (halves := piece.halves()):
        parts = (yield from listen(halves[0], language)) + (yield from listen(halves[1], language))
        if not parts and first.is_no_speech:
            return []
        languages = {part.language for part in parts if part.is_sure_of_language}
        has_more = sum(part.likely_tokens for part in parts) > first.likely_tokens
        is_better = first.loops or (first.skips_speech and has_more) or languages - {first.language}
        return parts if is_better else [first]  # A cut takes context away.
    if first.is_whole and first.is_likely:
        return [first]
    drafts = [first, (yield Reading(piece, language, in_full=True))]
    if drafts[-1].is_no_speech:
        return []
    for temperature in _TEMPERATURES:
        if all(draft.loops for draft in drafts):
            drafts.append((yield replace(drafts[-1].reading, temperature=temperature)))
    return [max(drafts, key=_merit)]


def _merit(draft: Draft) -> tuple[bool, bool, bool, float]:
    """A draft without words has the best log-probability of all."""
    return not draft.loops, draft.is_whole, bool(draft.likely_tokens), draft.avg_logprob


def settle_languages(drafts: list[Draft], usual: str | None) -> Listener:
    """A few words, or an accent, are easily taken for another language than the one before."""
    settled = []
    for draft in drafts:
        if draft.is_sure_of_language or usual in (None, draft.language):
            usual = draft.language if draft.is_sure_of_language else usual
            settled.append(draft)
        else:
            again = yield from listen(draft.reading.piece, usual)
            worst = min((each.avg_logprob for each in again if each.likely_tokens), default=-np.inf)
            is_better = worst > min(_FLUENT_LOGPROB, draft.avg_logprob + _CLEAR_GAIN)
            settled += again if is_better else [draft]
    return settled
