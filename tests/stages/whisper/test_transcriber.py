"""What a start checks and fetches of the model that transcribes."""

import json

import pytest
import transformers
from helpers import build_stage

from omni_runtime import ConfigError
from omni_runtime.stage import StageContext
from omni_stages.thinker.stage import Thinker
from omni_stages.whisper.transcriber import DEFAULT_MODEL, Transcriber

ASR = "some/ears"
ENGLISH_ONLY = {"generation_config.json": {"no_timestamps_token_id": 3}}


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 12, "vocab_size": 8}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**sizes, **tokens, encoder_ffn_dim=8, decoder_ffn_dim=8)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    generation = {"no_timestamps_token_id": 3, "lang_to_id": {"<|en|>": 1, "<|pt|>": 2}}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer = transformers.WhisperTokenizer(vocab={"<|endoftext|>": 0}, merges=[])
    transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(), tokenizer
    ).save_pretrained(folder)
    return folder


def test_whisper_is_checked_by_its_configs_and_fetches_one_copy_of_its_weights(hub, tiny_whisper):
    copies = {"model.fp32-00001-of-00002.safetensors": b"0", "pytorch_model.bin": b"1"}
    hub.publish(ASR, tiny_whisper, copies, {"model.safetensors.index.fp32.json": {}})
    transcriber = Transcriber(ASR, "pt", StageContext())
    assert hub.fetched == {"config.json", "generation_config.json"}
    transcriber._load()
    assert [name for name in hub.fetched if not name.endswith(".json")] == ["model.safetensors"]
    hub.fall_silent()
    Transcriber(ASR, "pt", StageContext())._load()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"asr_model": "some/eras"}, "asr_model must be .* but 'some/eras' is not a folder"),
        ({}, {"asr_model": "/no/such/folder"}, "asr_model must be .* not a folder, nor a hub id"),
        ({"config.json": {"model_type": "wav2vec2"}}, {}, "has the model_type 'wav2vec2'"),
        ({"model.safetensors": None}, {}, "asr_model must be .* has no model.safetensors"),
        ({"tokenizer.json": None}, {}, "asr_model must be .* has no tokenizer.json"),
        ({"generation_config.json": {}}, {}, "lacks Whisper's tokens"),
        ({}, {"asr_language": "elvish"}, "asr_language: unknown language 'elvish'; give a code"),
        ({}, {"asr_language": "de"}, "asr_language: .* does not know German"),
        (ENGLISH_ONLY, {"asr_language": "pt"}, "asr_language: .* does not know Portuguese"),
    ],
)
def test_bad_ears_fail_the_start(hub, tiny_whisper, tiny_vlm, change, settings, message):
    hub.publish(ASR, tiny_whisper, change)
    with pytest.raises(ConfigError, match=message):
        build_stage(Thinker, tiny_vlm, **{"asr_model": ASR} | settings)
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("language", ["pt", "pt-BR", "PT", "Portuguese", "<|pt|>"])
def test_the_default_ears_need_no_hub_at_the_start(hub, language):
    hub.fall_silent()
    assert Transcriber(DEFAULT_MODEL, language, StageContext())._language.code == "pt"
    assert hub.requests == []
