"""What a start checks and fetches of the model that transcribes."""

import pytest
from helpers import build_stage
from tiny_whisper import write_whisper

from omni_runtime import ConfigError, Omni
from omni_runtime.stage import StageContext
from omni_stages.whisper.languages import find_language
from omni_stages.whisper.stage import Whisper

ASR = "some/ears"
ENGLISH_ONLY = {"generation_config.json": {"no_timestamps_token_id": 3}}


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


def check(**settings):
    Whisper.check(Whisper.Settings(**settings), StageContext())


def test_whisper_is_checked_by_its_configs_and_fetches_one_copy_of_its_weights(hub, tiny_whisper):
    copies = {"model.fp32-00001-of-00002.safetensors": b"0", "pytorch_model.bin": b"1"}
    hub.publish(ASR, tiny_whisper, copies, {"model.safetensors.index.fp32.json": {}})
    check(asr_model=ASR, asr_language="pt")
    assert hub.fetched == {"config.json", "generation_config.json"}
    Whisper(Whisper.Settings(asr_model=ASR), StageContext())
    assert [name for name in hub.fetched if not name.endswith(".json")] == ["model.safetensors"]
    hub.fall_silent()
    check(asr_model=ASR, asr_language="pt")
    build_stage(Whisper, ASR)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"asr_model": "some/eras"}, "asr_model must be .* but 'some/eras' is not a folder"),
        ({}, {"asr_model": "/no/such/folder"}, "asr_model must be .* not a folder, nor a hub id"),
        ({"config.json": {"model_type": "wav2vec2"}}, {}, "has the model_type 'wav2vec2'"),
        ({"model.safetensors": None}, {}, "asr_model must be .* has no model.safetensors"),
        ({"tokenizer.json": None}, {}, "asr_model must be .* has no tokenizer.json"),
        ({"generation_config.json": {}}, {}, "lacks Whisper's no_timestamps_token_id"),
        ({}, {"asr_language": "elvish"}, "asr_language: unknown language 'elvish'; give a code"),
        ({}, {"stage_0_asr_language": "de"}, "asr_language: .* does not know German"),
        (ENGLISH_ONLY, {"asr_language": "pt"}, "asr_language: .* does not know Portuguese"),
        ({}, {"hearing_model": "some/other"}, "name only one"),
    ],
)
def test_bad_ears_fail_the_start(hub, tiny_whisper, tiny_vlm, change, settings, message):
    hub.publish(ASR, tiny_whisper, change)
    with pytest.raises(ConfigError, match=message):
        Omni(
            tiny_vlm, executor="inline", output_modalities=["text"], **{"asr_model": ASR} | settings
        )
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("language", ["pt", "pt-BR", "PT", "Portuguese", "<|pt|>"])
def test_the_default_ears_need_no_hub_at_the_start(hub, language):
    hub.fall_silent()
    check(asr_language=language)
    assert find_language(language).code == "pt"
    assert hub.requests == []
