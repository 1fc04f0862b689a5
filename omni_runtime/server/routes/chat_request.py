"""The body of POST /v1/chat/completions, read into a prompt and sampling values."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from ...errors import suggest
from ...request.sampling_params import SamplingParams
from ..errors import ApiError, unsupported
from .audio_formats import AudioFormat
from .fields import PromptFields, Voice, check_small, sampling_params

_TEMPLATE_KEYS = {"use_tts_template": "use_tts", "enable_thinking": "enable_thinking"}
_MAX_STAGES = 64


class _SamplingFields(BaseModel):
    """These go to the first stage as they are, and `SamplingParams` checks them."""

    max_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    seed: Any = None
    stop: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    top_k: Any = None
    min_p: Any = None
    min_tokens: Any = None
    repetition_penalty: Any = None
    ignore_eos: Any = None
    stop_token_ids: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    skip_special_tokens: Any = None
    include_stop_str_in_output: Any = None


class AudioOptions(BaseModel, extra="forbid"):
    voice: Voice | None = None
    format: AudioFormat | None = None
    ref_audio: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(PromptFields, _SamplingFields):
    ignored: ClassVar = frozenset(
        {"metadata", "store", "service_tier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"parallel_tool_calls", "request_id"}
    )
    lacking: ClassVar = {
        "n": (1,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[Any] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    modalities: list[Literal["text", "audio"]] | None = Field(default=None, min_length=1)
    audio: AudioOptions = AudioOptions()
    voice: Voice | None = None
    ref_audio: str | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    sampling_params_list: list[dict[str, Any] | None] = Field(default=[], max_length=_MAX_STAGES)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    def sampling(self) -> list[SamplingParams]:
        shared = self.model_fields_set & _SamplingFields.model_fields.keys()
        first = {key: getattr(self, key) for key in shared}
        if self.max_completion_tokens is not None:
            first["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            first["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs': true", "top_logprobs")
        entries = [entry or {} for entry in self.sampling_params_list or [None]]
        return [sampling_params(entry) for entry in (entries[0] | first, *entries[1:])]

    def prompt(self, modalities: list[str], transcripts: Mapping[str, str]) -> dict[str, Any]:
        options = dict(self.mm_processor_kwargs)
        for key, value in self.chat_template_kwargs.items():
            if key not in _TEMPLATE_KEYS:
                problem = f"unknown key '{key}'; {suggest(key[:100], _TEMPLATE_KEYS)}"
                raise ApiError(f"chat_template_kwargs: {problem}", "chat_template_kwargs")
            options[_TEMPLATE_KEYS[key]] = value
        check_small("mm_processor_kwargs", options)
        return self.prompt_keys() | {
            "messages": [
                _with_words(message, f"messages[{index}]", transcripts)
                for index, message in enumerate(self.messages)
            ],
            "modalities": modalities,
            "mm_processor_kwargs": options,
        }


def _with_words(message: Any, place: str, transcripts: Mapping[str, str]) -> Any:
    """An earlier spoken reply goes back to the model as its transcript."""
    if not isinstance(message, dict):
        return message
    for key in ("tool_calls", "function_call"):
        if message.get(key):
            raise unsupported(f"{place}.{key}")
    if message.get("content") or (audio := message.get("audio")) is None:
        return message
    if not isinstance(audio, dict):
        raise ApiError(f"{place}.audio must be an object with an 'id'", f"{place}.audio")
    words = audio.get("transcript") or transcripts.get(str(audio.get("id")))
    if words is None:
        raise ApiError(
            f"{place}: this server has no spoken reply with the id {audio.get('id')!r}, or no "
            "longer; send its transcript as 'content'",
            f"{place}.audio.id",
            code="audio_not_found",
        )
    return message | {"content": words if isinstance(words, str) else None}
