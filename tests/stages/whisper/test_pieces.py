"""Where a recording is cut, and which words get which times."""

import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from tiny_whisper import write_whisper

from omni_runtime.media import load_audio
from omni_runtime.media.voice_activity import VoiceDetector
from omni_runtime.samples import sample_audio
from omni_stages.whisper.checkpoint import read_config
from omni_stages.whisper.drafts import (
    MOST_COMPRESSION,
    Draft,
    Reading,
    compression_ratio,
    first_rows,
)
from omni_stages.whisper.pieces import Piece, audible, next_piece
from omni_stages.whisper.timing import segments_of
from omni_stages.whisper.vocabulary import Generation, Vocabulary

SPEECH = load_audio(sample_audio()).resampled(16000)
BY_LOUDNESS = SimpleNamespace(probabilities=lambda samples: 1.0 * (samples[::512] > 0.05))


def pieces_of(recording, detector):
    start = 0
    while start < len(recording):
        piece, end = next_piece(recording, start, detector)
        assert end > start and (piece is None or start <= piece.start < piece.end == end)
        start = end
        if piece:
            yield piece


def test_long_silence_is_cut_and_quiet_speech_is_kept():
    detector = VoiceDetector()
    hiss = np.random.default_rng(0).normal(0, 0.001, 20 * 16000).astype(np.float32)

    def kept(samples):
        return sum(len(piece.samples) for piece in pieces_of(samples, detector))

    assert kept(hiss) == kept(30 * hiss) == kept(hiss + 0.1) == kept(hiss[:1]) == 0
    assert kept(SPEECH + 30 * hiss[: len(SPEECH)]) == kept(SPEECH / 300) == len(SPEECH)
    both = kept(np.concatenate([hiss, SPEECH, hiss, SPEECH, hiss]))
    assert 2 * len(SPEECH) <= both <= 2 * len(SPEECH) + 2.5 * 16000


def test_a_click_does_not_keep_a_quiet_recording_quiet():
    quiet = SPEECH / 300
    clicked = np.concatenate([np.float32([0.9] + [0] * 511), quiet])
    assert np.abs(audible(clicked)).max() <= 1
    assert audible(clicked)[512:].std() == pytest.approx(audible(quiet).std(), rel=0.2)


@pytest.mark.parametrize("seed", range(20))
def test_all_speech_lies_in_exactly_one_piece_and_in_one_of_its_halves(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([4, 8, 20, 60, 150, 900], 30)
    is_speech = np.repeat(np.arange(30) % 2 == seed % 2, lengths)
    # A spike at each frame's start, which a cut's mean leaves alone.
    recording = np.zeros(512 * len(is_speech) - rng.integers(511), np.float32)
    recording[::512] = is_speech
    covered = np.zeros(len(is_speech), int)
    for piece in pieces_of(recording, BY_LOUDNESS):
        assert len(piece.samples) <= 30 * 16000
        for part in piece.halves() or [piece]:
            assert part.speech.any()
            covered[part.start // 512 : -(-part.end // 512)] += 1
    assert covered.max() == 1
    assert covered[is_speech].all()


def test_a_long_clip_is_heard_without_a_copy_of_it():
    recording = np.tile(np.float16([1, *[0] * 511]), 20 * 60 * 16000 // 512)
    tracemalloc.start()
    lengths = [len(piece.samples) for piece in pieces_of(recording, BY_LOUDNESS)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(lengths) == len(recording)
    assert peak < recording.nbytes / 4


@pytest.mark.parametrize("seed", range(10))
def test_the_path_is_the_best_of_all(seed):
    gaze = np.random.default_rng(seed).random((4, 7)) ** 4
    scores = gaze / np.linalg.norm(gaze, axis=0)

    def total(starts):
        ends = [*starts[1:], 7]
        return sum(row[a:b].sum() for row, a, b in zip(scores, starts, ends, strict=True))

    paths = [(0, *rest) for rest in itertools.combinations(range(1, 7), 3)]
    assert total(first_rows(gaze).tolist()) == pytest.approx(max(map(total, paths)))


@pytest.mark.parametrize(
    ("text", "spaces_words", "expected"),
    [
        (' "Où?" - it\'s 5.', True, ['"Où?"', "- it's", "5."]),
        ("你好，世界 OK", False, ["你", "好，", "世", "界", "OK"]),
    ],
)
def test_words_are_whole_characters_and_keep_out_of_a_pause(tmp_path, text, spaces_words, expected):
    folder = write_whisper(tmp_path)
    vocabulary = Vocabulary(folder, read_config(folder / "generation_config.json", Generation))
    ids = vocabulary.encode(text)
    speech = np.repeat([True, False, True], [25, 50, 25])  # Quiet from 0.8 s to 2.4 s.
    piece = Piece(160_000, np.zeros(51_199, np.float32), 1.0 * speech, speech)
    spoken_rows = np.array_split([*range(40), *range(120, 160)], len(ids))
    gaze = np.array([np.isin(range(160), rows) for rows in spoken_rows]) + 1e-3
    flags = np.ones(len(ids), bool)
    draft = Draft(Reading(piece, "en"), "en", 1, 0, ids, text, 0.0 * flags, flags, gaze, False)
    (segment,) = segments_of(draft, vocabulary, spaces_words)
    assert [word.text for word in segment.words] == expected
    assert (segment.text, segment.start, segment.end) == (text.strip(), 10, 13.19)
    edges = [edge for word in segment.words for edge in (word.start, word.end)]
    assert edges == sorted(edges) and edges[-1] <= piece.end / 16000
    assert all(word.end <= 10.8 or word.start >= 12.4 for word in segment.words)


def test_a_script_of_three_bytes_a_letter_loops_only_if_it_repeats_itself():
    letters = np.random.default_rng(0).choice(list("கசடதபறயரலவாிுெ் "), 300)
    assert compression_ratio("".join(letters)) < MOST_COMPRESSION
    assert compression_ratio("".join(letters[:20]) * 6) > MOST_COMPRESSION
