"""OpenAI's names for models and voices."""

from typing import get_args

import pytest
from helpers import TOY
from openai.types import AudioModel, ChatModel, ResponsesModel
from openai.types.audio import SpeechModel, speech_create_params
from openai.types.realtime import RealtimeSessionCreateRequest

from omni_runtime import ConfigError
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.server.errors import ApiError
from omni_runtime.server.names import ModelNames, VoiceNames


def literals(*types):
    for each in types:
        yield from [each] if isinstance(each, str) else literals(*get_args(each))


def test_every_model_that_openais_package_names_is_the_served_one():
    realtime = RealtimeSessionCreateRequest.model_fields["model"].annotation
    names = set(literals(ChatModel, ResponsesModel, AudioModel, SpeechModel, realtime))
    assert {"gpt-4o", "o3", "whisper-1", "tts-1", "gpt-realtime"} < names
    models = ModelNames("maker/model", ["first", "second"])
    assert {models.resolve(name) for name in [*names, "", None]} == {"first"}
    assert models.resolve("second") == "second"


@pytest.mark.parametrize(
    "name",
    ["maker/model", "gpt2", "gpt-oss-20b", "gpt-j-6b", "gpt-image-1", "o1x", "whisper-large"],
)
def test_any_other_name_is_a_404(name):
    with pytest.raises(ApiError, match="this server has 'first'") as caught:
        ModelNames("maker/model", ["first"]).resolve(name)
    assert caught.value.status == 404


def test_openais_voices_are_the_default_unless_the_deploy_file_maps_them():
    mapped = load_deploy_config(TOY, {"openai_voices": {"onyx": "Bob"}}).pipeline.openai_voices
    voices = VoiceNames(["Ann", "Bob"], mapped)
    names = set(literals(speech_create_params.Voice))
    assert {name: own for name in names if (own := voices.resolve(name))} == {"onyx": "Bob"}
    assert [voices.resolve(name) for name in ("Onyx", "ann", "default")] == ["Bob", "Ann", None]


def test_a_wrong_map_of_voices_is_refused():
    with pytest.raises(ConfigError, match=r"openai_voices.*'onyx'.*not 'onix'"):
        load_deploy_config(TOY, {"openai_voices": {"onix": "Bob"}})
    with pytest.raises(ConfigError, match="did you mean 'Bob'"):
        VoiceNames(["Ann", "Bob"], {"onyx": "Bop"})
