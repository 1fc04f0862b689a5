"""The voice follows the reply's language."""

import json
import sys

import numpy as np
import pytest
import tiny_models
from helpers import run_stage
from piper_runs import TEXT, make_stages, speak

from omni_runtime.stage import Chunk, Request, SamplingParams

GERMAN = "Das Bild zeigt eine Katze, die 1984 auf dem Sofa schläft. Sie ist grau."


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("voices"), {}
    for speakers, (language, rate) in enumerate(
        [("de", 16000), ("cmn", 22050), ("en-gb", 22050)], 2
    ):
        path = tiny_models.write_voice(folder / f"{language}.onnx", speakers, rate)
        config = path.with_suffix(".onnx.json")
        espeak = {"voice": language.replace("en-gb", "en-gb-x-rp")}
        config.write_text(json.dumps(json.loads(config.read_text()) | {"espeak": espeak}))
        paths[language] = str(path)
    return paths


@pytest.fixture(scope="module")
def stages(tiny_voice, voices):
    return make_stages(tiny_voice, voices=tuple(voices.values()))


def audio(stages, text, voice=None, characters_per_chunk=1000):
    return np.concatenate(speak(stages, [(text, 1, voice)], characters_per_chunk)[0])


@pytest.mark.parametrize(
    ("text", "language"),
    [
        (GERMAN, "de"),
        ("今天天气很好，我们去公园。", "cmn"),
        (TEXT, None),
        ("OK.", None),
        ("Voici une photo de la mer et du ciel.", None),
    ],
)
def test_a_reply_gets_the_listed_voice_of_its_language(stages, tiny_voice, voices, text, language):
    expected = audio(make_stages(voices.get(language, tiny_voice)), text)
    for characters_per_chunk in (1, 1000):
        np.testing.assert_array_equal(audio(stages, text, None, characters_per_chunk), expected)


def test_a_named_voice_is_kept(stages, tiny_voice):
    expected = audio(make_stages(tiny_voice), GERMAN)
    np.testing.assert_array_equal(audio(stages, GERMAN, tiny_voice), expected)


def test_one_language_needs_no_guess(tiny_voice, voices, monkeypatch):
    monkeypatch.setitem(sys.modules, "py3langid.langid", None)
    assert len(audio(make_stages(tiny_voice, voices=(voices["en-gb"],)), GERMAN))


@pytest.mark.parametrize("heard_share", [0.02, 0.5, 0.9])
def test_a_late_choice_loses_no_sound_and_is_replayed(stages, voices, heard_share):
    def say(**replay):
        request = Request("r", SamplingParams(seed=1), **replay)
        text = Chunk("r", f"OK. {GERMAN} {GERMAN}", finish_reason="stop")
        frames = run_stage(stages[0], request, [text])
        return frames[:-1], np.concatenate([c.audio for c in run_stage(stages[1], request, frames)])

    frames, expected = say()
    first, *rest = draws = [chunk.draws[0] for chunk in frames]
    seconds = 256 * (first / 22050 + sum(rest) / 16000)
    assert len(expected) == pytest.approx(24000 * seconds, abs=2)
    heard = int(heard_share * len(expected))
    _, replayed = say(forced_draws=draws, samples_delivered=heard, seconds_heard=heard / 24000)
    np.testing.assert_array_equal(replayed[heard:], expected[heard:])


def test_the_choice_reaches_a_vocoder_that_lists_no_voices(stages, tiny_voice):
    vocoder = make_stages(tiny_voice)[1]
    np.testing.assert_array_equal(audio((stages[0], vocoder), GERMAN), audio(stages, GERMAN))
