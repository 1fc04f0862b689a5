"""The map from Piper's audio back to the text as it was written."""

import itertools

import numpy as np
import pytest
from helpers import run_stage
from piper import PiperVoice, SynthesisConfig
from piper_runs import NO_NOISE, REPOSITORY, TEXT, make_stages

from omni_runtime.coordinator.delivered import Delivered
from omni_runtime.hub import Repository
from omni_runtime.stage import Chunk, Mark, Request, SamplingParams
from omni_stages.piper.voices import find_voice
from omni_stages.piper.word_ends import word_ends

WRITTEN = "# Prices\n\nIt is **in the** box, at $5.20 or [less](http://a.b/c). Done 🎉\n"


@pytest.fixture(scope="module")
def stages(tiny_voice):
    return make_stages(tiny_voice)


def say(stages, text, **replay):
    request = Request("r", SamplingParams(seed=1), **replay)
    frames = run_stage(stages[0], request, [Chunk("r", text, finish_reason="stop")])
    return frames, run_stage(stages[1], request, frames)


def marks_of(chunks):
    return [mark for chunk in chunks for mark in chunk.marks]


@pytest.mark.parametrize(
    ("alone", "together"),
    [
        ("ɪn|ðə|sˈʌn|ʌv|ˈeɪ|dˈeɪ.", "ɪn|ðə| sˈʌn| əv|ə| dˈeɪ|."),
        ("fˈaɪv dˈɒləz, |ɔː|-|kˌeɪˈɛm|ɒv", "fˈaɪv dˈɒləz|, ɔːɹ|| kɪlˈɒmɪtəz| ɒv|, "),
    ],
)
def test_words_are_found_where_the_phonemiser_joined_or_changed_them(alone, together):
    ends = word_ends(alone.replace("-", "").split("|"), together.replace("|", ""))
    assert ends == list(itertools.accumulate(map(len, together.split("|")[:-1])))


def test_every_written_word_is_marked_ahead_of_its_sound(stages):
    frames, chunks = say(stages, WRITTEN)
    marks = marks_of(chunks)
    ends = sorted({mark.characters for mark in marks})
    assert [WRITTEN[start:end] for start, end in itertools.pairwise([0, *ends])] == [
        *("# Prices", "\n\nIt", " is", " **in", " the**", " box,", " at", " $5.20", " or"),
        *(" [less](http://a.b/c).", " Done", " 🎉\n"),
    ]
    assert all(a < b and a.characters <= b.characters for a, b in itertools.pairwise(marks))
    played = 0
    for chunk in chunks:
        assert all(mark.sample >= played for mark in chunk.marks)
        played += len(chunk.audio)
    assert marks[-1] == Mark(played, len(WRITTEN))
    for count in itertools.accumulate(chunk.draws[0] for chunk in frames[:-1]):
        assert round(count * 256 * 24000 / 22050) in [mark.sample for mark in marks]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_replay_gives_the_same_marks_once_each(stages, share):
    frames, chunks = say(stages, f"{TEXT} {WRITTEN}")
    delivered = Delivered()
    before = [delivered.new_part(chunk) for chunk in chunks[: int(share * len(chunks))]]
    _, again = say(
        stages,
        f"{TEXT} {WRITTEN}",
        forced_draws=[chunk.draws[0] for chunk in frames[:-1]],
        samples_delivered=delivered.samples,
        seconds_heard=delivered.samples / 24000,
    )
    delivered.rewind()
    assert marks_of([*before, *map(delivered.new_part, again)]) == marks_of(chunks)


@pytest.mark.real_weights
def test_the_real_voices_marks_are_where_pipers_own_alignment_has_the_gaps():
    name, text = "en_US-ljspeech-medium", "Extraordinary cats go home."
    _, chunks = say(make_stages(name, **NO_NOISE), text)
    piper = PiperVoice.load(find_voice(name, Repository(REPOSITORY)).graph, include_alignments=True)
    (whole,) = piper.synthesize(text, SynthesisConfig(**NO_NOISE), include_alignments=True)
    phonemes = whole.phoneme_alignments
    starts = np.cumsum([0, *(each.num_samples for each in phonemes)]) * 24000 / 22050
    gaps = [start for start, each in zip(starts, phonemes, strict=False) if each.phoneme in " ."]
    marks = marks_of(chunks)
    assert [mark.characters for mark in marks] == [13, 18, 21, 27, 27]
    assert [mark.sample for mark in marks] == pytest.approx([*gaps, starts[-1]], abs=0.5)
