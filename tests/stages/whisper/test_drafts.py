"""Which of a piece's drafts are kept."""

import numpy as np

from omni_stages.whisper.drafts import Draft, Reading, listen, settle_languages
from omni_stages.whisper.pieces import Piece


def piece_of(*lengths):
    """Frames of speech and of quiet, in turn."""
    speech = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
    return Piece(0, np.zeros(512 * len(speech), np.float32), 1.0 * speech, speech)


def draft_of(reading, text, logprob=-0.1, *, skips=False, no_speech=0.0, language=("en", 1.0)):
    """A token for each word. One that skips speech looks only at the start."""
    count, rows = len(text.split()), len(reading.piece.samples) // 320
    gaze = np.zeros((count, rows))
    for token, own in enumerate(np.array_split(range(10 if skips else rows), count or 1)[:count]):
        gaze[token, own] = 1
    logprobs, flags = np.full(count, logprob), np.ones(count, bool)
    return Draft(reading, *language, no_speech, [], text, logprobs, flags, gaze, False)


def kept(listener, answer):
    try:
        reading = next(listener)
        while True:
            reading = listener.send(answer(reading))
    except StopIteration as stop:
        return [draft.text for draft in stop.value]


def test_halves_replace_a_draft_only_with_more_words_that_are_likely():
    piece = piece_of(60, 10, 60)

    def answer(logprob):
        return lambda reading: (
            draft_of(reading, "a b c d", skips=True)
            if reading.piece is piece
            else draft_of(reading, "x y z", logprob)
        )

    assert kept(listen(piece, None), answer(-0.1)) == ["x y z", "x y z"]
    assert kept(listen(piece, None), answer(-1.5)) == ["a b c d"]


def test_noise_gives_no_words_whether_or_not_it_can_be_halved():
    def answer(reading):
        return draft_of(reading, "Thank you.", -2, skips=True, no_speech=0.9)

    for piece in (piece_of(60), piece_of(60, 10, 60)):
        assert kept(listen(piece, None), answer) == []


def test_an_empty_retry_does_not_take_the_words_away():
    def answer(reading):
        return draft_of(reading, "" if reading.in_full else "a b", skips=True)

    assert kept(listen(piece_of(100), None), answer) == ["a b"]
    doubtful = draft_of(Reading(piece_of(15), None), "Sí.", language=("es", 0.5))
    assert kept(settle_languages([doubtful], "en"), lambda each: draft_of(each, "")) == ["Sí."]
