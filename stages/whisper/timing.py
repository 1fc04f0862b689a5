"""From a draft to segments and words with times, by where the model looked as it wrote them."""

import itertools
from collections.abc import Iterator

import numpy as np

from omni_runtime.media.voice_activity import FRAME_SAMPLES, RATE, runs
from omni_runtime.stage import Segment, Word

from .drafts import Draft, compression_ratio, first_rows
from .encoder import ROW_SAMPLES
from .languages import name_of
from .vocabulary import HALF_A_CHARACTER, Vocabulary

_ROW_S, _FRAME_S = ROW_SAMPLES / RATE, FRAME_SAMPLES / RATE
_LINGER_S = 0.5  # A subtitle stays a moment in a pause, and so does a segment.


def segments_of(draft: Draft, vocabulary: Vocabulary, spaces_words: bool) -> list[Segment]:
    piece, text_ids = draft.reading.piece, [t for t in draft.token_ids if t < vocabulary.end]
    if not draft.text.strip():
        return []
    length = len(piece.samples) / RATE
    edges = np.append(first_rows(draft.gaze) * _ROW_S, length)
    talk = np.minimum(runs(piece.speech) * _FRAME_S, length)

    def clock(seconds: float) -> float:
        """In the recording, to a hundredth, and never rounded past the piece's end."""
        return min(round(piece.start / RATE + seconds, 2), piece.end * 100 // RATE / 100)

    def word(tokens: range) -> Word:
        start, end = _within(talk, edges[tokens.start], edges[tokens.stop])
        text = vocabulary.decode(text_ids[tokens.start : tokens.stop]).strip()
        probability = float(np.exp(draft.logprobs[tokens.start : tokens.stop]).mean())
        return Word(text, clock(start), clock(end), round(probability, 3))

    phrases, done = [], 0
    for is_text, run in itertools.groupby(draft.token_ids, lambda token: token < vocabulary.end):
        if is_text:
            own = list(run)
            spans = _word_spans(own, vocabulary, spaces_words)
            words = [word(range(done + span.start, done + span.stop)) for span in spans]
            phrases += [(own, words)] if (words := [w for w in words if w.text]) else []
            done += len(own)
    between = [(a[-1].end + b[0].start) / 2 for (_, a), (_, b) in itertools.pairwise(phrases)]
    bounds = itertools.pairwise([clock(0), *between, clock(length)])
    ratio, language_name = compression_ratio(draft.text), name_of(draft.language)
    return [
        Segment(
            vocabulary.decode(own).strip(),
            round(max(earliest, words[0].start - _LINGER_S), 2),
            round(min(latest, words[-1].end + _LINGER_S), 2),
            draft.language,
            words,
            own,
            draft.avg_logprob,
            draft.no_speech_prob,
            ratio,
            draft.reading.temperature,
            language_name,
        )
        for (own, words), (earliest, latest) in zip(phrases, bounds, strict=True)
    ]


def _within(talk: np.ndarray, start: float, end: float) -> tuple[float, float]:
    """A path has to cross each pause, and gives it to some word. That keeps its longest part."""
    parts = talk.clip(start, end)
    first, last = parts[np.diff(parts).argmax()]
    return (float(first), float(last)) if last > first else (float(start), float(end))


def _word_spans(
    token_ids: list[int], vocabulary: Vocabulary, spaces_words: bool
) -> Iterator[range]:
    """In a script without spaces, each token that ends on a whole character is a word."""
    start = whole = 0
    has_letter = False
    for end in range(1, len(token_ids) + 1):
        text = vocabulary.decode(token_ids[whole:end])
        if text.endswith(HALF_A_CHARACTER):
            continue
        is_letter = any(map(str.isalnum, text))
        is_new = text[:1].isspace() or (is_letter and not spaces_words and not text.isascii())
        if is_new and has_letter:
            yield range(start, whole)
            start, has_letter = whole, False
        whole, has_letter = end, has_letter or is_letter
    yield range(start, len(token_ids))
