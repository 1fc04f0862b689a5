"""The default Whisper on real speech that is hard to get whole."""

import shutil
import subprocess
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import soundfile
from helpers import build_stage, run_stage
from transformers import WhisperTokenizer

from omni_runtime.media import Audio, load_audio
from omni_runtime.request.transcripts import join_transcripts
from omni_runtime.samples import sample_audio
from omni_runtime.stage import Prompt, Request, SamplingParams
from omni_stages.whisper.stage import Whisper

pytestmark = pytest.mark.real_weights


@pytest.fixture(scope="module")
def stage():
    return build_stage(Whisper, "openai/whisper-base")


@pytest.fixture(scope="module")
def rows(real_media):
    """Each clip with its words."""
    folder = real_media.parent / "speech"
    lines = (line.split("\t") for line in (folder / "transcripts.tsv").read_text().splitlines())
    return [(soundfile.read(folder / name, dtype="float32")[0], words) for name, words in lines]


@pytest.fixture(scope="module")
def error_rate():
    normalise = WhisperTokenizer.from_pretrained("openai/whisper-base").normalize
    return lambda said, heard: jiwer.wer(normalise(" ".join(said)), normalise(heard))


def request_for(*clips, name="r", **options):
    media = {"audio": [Audio(np.concatenate(clips).astype(np.float32), 16000)]}
    return Request(name, SamplingParams(), Prompt(task="transcribe", media=media, **options))


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def hear(stage, *clips, **options):
    return text_of(run_stage(stage, request_for(*clips, **options)))


def level(samples):
    return np.sqrt(np.mean(samples**2))


def test_a_long_reading_is_whole_and_timed_and_a_replay_goes_on_where_it_was(
    stage, rows, error_rate
):
    clips, said = zip(*rows[:9], strict=True)
    chunks = run_stage(stage, request := request_for(*clips))
    assert error_rate(said, text_of(chunks)) <= 0.12
    whole = join_transcripts([chunk.transcript for chunk in chunks])
    assert (whole.language, whole.position) == ("en", whole.duration)
    assert text_of(chunks) == " ".join(segment.text for segment in whole.segments)
    words = [word for segment in whole.segments for word in segment.words]
    assert " ".join(word.text for word in words) == text_of(chunks)
    edges = [edge for word in words for edge in (word.start, word.end)]
    assert edges == sorted(edges)
    starts = np.cumsum([0, *map(len, clips)]) / 16000
    for number, first in [(1, "really"), (2, "statement"), (3, "always"), (4, "think")]:
        assert 0 < next(word for word in words if word.text == first).start - starts[number] < 1.5
    assert len(chunks) > 2
    draws = [draw for chunk in chunks[:-2] for draw in chunk.draws]
    assert text_of(run_stage(stage, replace(request, forced_draws=draws))) == text_of(chunks[-2:])


def test_speech_under_hum(stage, rows, error_rate):
    clip, said = rows[1]
    hum = 4 * np.sqrt(2) * level(clip) * np.sin(2 * np.pi * 50 * np.arange(len(clip)) / 16000)
    assert error_rate([said], hear(stage, clip + hum)) <= 0.1


def test_a_second_speaker_who_is_much_quieter(stage, rows, error_rate):
    (loud, first), (other, second) = rows[1], rows[18]
    quiet = other * level(loud) / level(other) * 10 ** (-25 / 20)
    assert error_rate([first, second], hear(stage, loud, quiet)) <= 0.1


def test_a_sentence_that_is_said_eight_times(stage, rows, error_rate):
    clip, said = rows[0]
    assert error_rate([said] * 8, hear(stage, *[clip, np.zeros(8000)] * 8)) == 0


def test_music_gives_no_words(stage):
    notes = np.repeat(np.random.default_rng(0).choice([220, 262, 294, 330, 392], 40), 4000)
    phase, fading = 2 * np.pi * np.cumsum(notes) / 16000, np.exp(-np.arange(4000) / 2000)
    tune = sum(np.sin(k * phase) / k for k in range(1, 6)) * np.tile(fading, 40)
    assert hear(stage, tune / 10) == ""


def test_a_prompt_gives_a_name_its_spelling(stage, rows):
    clip, _ = rows[3]
    assert "Helstone" not in hear(stage, clip)
    assert "Helstone" in hear(stage, clip, hint="Margaret Hale came from Helstone.")


def test_a_list_of_names_is_not_taken_for_the_start_of_a_sentence(stage, rows):
    assert all(hear(stage, clip, hint="Helstone, eunuch")[0].isupper() for clip, _ in rows[:3])


def test_a_short_clip_passes_a_long_recording(stage):
    clip = load_audio(sample_audio()).resampled(16000)
    for request in (request_for(np.tile(clip, 200), name="long"), request_for(clip)):
        stage.add(request, stage.prepare(request))
        for _ in range(3):
            stage.step()
    while not (chunks := stage.step()):
        pass
    assert (chunks[0].request_id, chunks[0].last) == ("r", True)
    stage.drop("long")
    assert not (stage.has_work() or stage._engine.has_work())


@pytest.fixture(scope="module")
def spanish():
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    text = "Buenos días a todos. Hoy vamos a hablar de la historia de nuestra ciudad."
    command = ["espeak-ng", "-v", "es", "-s", "140", "--stdout", text]
    return load_audio(subprocess.run(command, capture_output=True, check=True).stdout).resampled(
        16000
    )


def test_each_language_is_written_in_itself_unless_english_is_asked_for(stage, rows, spanish):
    chunks = run_stage(stage, request_for(spanish / 2, rows[1][0]))
    first, *_, last = join_transcripts([chunk.transcript for chunk in chunks]).segments
    assert (first.language, last.language) == ("es", "en")
    assert "vamos a hablar de la historia" in text_of(chunks)
    assert "better than anything else he said" in text_of(chunks)
    assert "talk about the" in hear(stage, spanish / 2, translate=True)
