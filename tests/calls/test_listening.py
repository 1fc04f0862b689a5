"""The two small models, on real speech."""

import logging
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import soundfile
import soxr
from helpers import ROOT
from transformers import WhisperFeatureExtractor

from omni_runtime.calls.listening.ears import Ears
from omni_runtime.calls.listening.end_of_turn import MODEL_FILE, EndOfTurn, features
from omni_runtime.calls.listening.turn_taking import Signal, TurnTaker
from omni_runtime.calls.listening.voicing import is_voice, periodicity
from omni_runtime.calls.settings import TurnDetection
from omni_runtime.media import Audio
from omni_runtime.media.voice_activity import RATE, VoiceDetector


@pytest.fixture(scope="module")
def speech():
    samples, rate = soundfile.read(ROOT / "omni_runtime/samples/train.flac", dtype="float32")
    return soxr.resample(samples, rate, RATE)


@pytest.fixture(scope="module")
def detector():
    return VoiceDetector()


def frames_of(detector, samples, rate=RATE, size=320):
    ears = Ears(detector)
    pieces = (Audio(samples[at : at + size], rate) for at in range(0, len(samples), size))
    return [frame for piece in pieces for frame in ears.take(piece, 0)] + ears.flush(0)


@pytest.mark.parametrize("size", [7, 512, 16_000])
def test_a_stream_is_judged_as_the_whole_is_however_it_is_cut(detector, speech, size):
    frames = frames_of(detector, speech, size=size)
    assert np.array_equal(np.concatenate([frame.samples for frame in frames]), speech)
    whole = detector.probabilities(speech)[:-1]
    assert [frame.probability for frame in frames[:-1]] == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("rate", [8000, 24_000, 44_100])
def test_other_rates_keep_their_time(detector, speech, rate):
    frames = frames_of(detector, soxr.resample(speech, RATE, rate), rate)
    samples = np.concatenate([frame.samples for frame in frames])
    assert abs(len(samples) - len(speech)) <= 2
    assert np.corrcoef(samples[: len(speech) - 2], speech[:-2])[0, 1] > 0.8


def noises():
    random, time = np.random.default_rng(0), np.arange(RATE // 2) / RATE
    hiss = random.standard_normal(len(time))
    yield np.eye(1, RATE // 2)[0]  # A click.
    yield np.sin(2 * np.pi * 120 * time) * np.exp(-time / 0.03)  # A knock.
    yield 0.5 * np.sin(2 * np.pi * 880 * time)  # A beep.
    yield np.convolve(hiss, np.hanning(12), "same") * np.exp(-time / 0.1) / 6  # A burst of breath.


def test_noises_begin_no_turn_and_speech_does(detector, speech):
    quiet = np.zeros(RATE)
    sound = np.concatenate(
        [*(part for noise in noises() for part in (quiet, noise)), quiet, speech]
    )
    taker = TurnTaker(TurnDetection())
    frames = frames_of(detector, sound.astype(np.float32))
    starts = [taker.position for frame in frames if taker.take(frame) is Signal.STARTED]
    assert len(starts) == 1 and 0 < starts[0] - (len(sound) - len(speech)) < 0.4 * RATE


@pytest.mark.parametrize("pitch", [70, 130, 380])
def test_periodicity_is_the_best_correlation_a_period_later(pitch):
    hiss = np.random.default_rng(0).standard_normal(512)
    for frame, is_pitched in [(hiss, False), (np.arange(512) * pitch / RATE % 1 + hiss / 20, True)]:
        sound = frame - frame.mean()
        pairs = [(sound[:-lag], sound[lag:]) for lag in range(40, 250)]
        expected = max(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
        assert periodicity(frame) == pytest.approx(expected)
        assert is_voice(frame, 0.95) is is_pitched and not is_voice(frame, 0.6)


@pytest.mark.parametrize("repeats", [1, 4])
def test_the_features_are_those_of_transformers(speech, repeats):
    sound = np.tile(speech, repeats)
    last = np.concatenate([np.zeros(8 * RATE, np.float32), sound])[-8 * RATE :]
    extractor = WhisperFeatureExtractor(chunk_length=8)
    expected = extractor(last, sampling_rate=RATE, do_normalize=True)["input_features"][0]
    np.testing.assert_allclose(features(sound), expected, atol=1e-3)


@pytest.mark.real_weights
def test_smart_turn_tells_a_sentence_from_half_of_one(speech, tmp_path):
    """Its makers' own package has a copy of the model."""
    download = ["pip", "download", "-q", "--no-deps", "-d", tmp_path, "pipecat-ai==1.14.0"]
    subprocess.run([sys.executable, "-m", *download], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        (tmp_path / MODEL_FILE).write_bytes(
            wheel.read(f"pipecat/audio/turn/smart_turn/data/{MODEL_FILE}")
        )
    judge, pause = EndOfTurn(str(tmp_path)), np.zeros(RATE // 5, np.float32)
    assert judge.is_finished(np.concatenate([speech, pause])) is True
    assert judge.is_finished(np.concatenate([speech[: len(speech) // 2], pause])) is False


@pytest.mark.parametrize("name", ["pipecat-ai/smart-turn-v3", "gone.onnx", "broken.onnx"])
def test_without_the_model_there_is_one_warning_and_no_verdict(hub, tmp_path, caplog, name):
    (tmp_path / "broken.onnx").write_text("not a model")
    judge = EndOfTurn(str(tmp_path / name) if name.endswith(".onnx") else name)
    with caplog.at_level(logging.WARNING, "omni_runtime.calls"):
        assert [judge.is_finished(np.zeros(RATE, np.float32)) for _ in range(2)] == [None, None]
    assert caplog.text.count("Silence alone ends a turn") == 1
