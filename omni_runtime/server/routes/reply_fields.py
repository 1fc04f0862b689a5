"""What chat, responses and completions share, from a request's fields to a prompt."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...errors import suggest
from ...request.sampling_params import SamplingParams, derive_seed
from ..errors import ApiError
from .fields import PromptFields, check_small, sampling_params

MAX_CHOICES = 128  # As OpenAI's.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_THINKING = "enable_thinking"
_TEMPLATE_KEYS = {"use_tts_template": "use_tts", _THINKING: _THINKING}
_FORMATS = ("text", "json_object", "json_schema")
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
    structured_outputs: Any = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ReplyFields(PromptFields, _SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sampling_params_list: list[dict[str, Any] | None] = Field(default=[], max_length=_MAX_STAGES)

    def sampling_with(self, **own: Any) -> list[SamplingParams]:
        """For each stage. `own` are the first's values that a route has under other names."""
        shared = self.model_fields_set & _SamplingFields.model_fields.keys()
        first = {key: getattr(self, key) for key in shared}
        own = {key: value for key, value in own.items() if value is not None}
        if "structured_outputs" in first.keys() & own:
            problem = "give 'structured_outputs' or a JSON format, not both"
            raise ApiError(problem, "structured_outputs")
        entries = [entry or {} for entry in self.sampling_params_list or [None]]
        return [sampling_params(entry) for entry in (entries[0] | first | own, *entries[1:])]


class ConversationFields(ReplyFields):
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None

    def effort(self) -> tuple[str, Effort | None]:
        """The route's name for the reasoning effort, and its value."""
        raise NotImplementedError

    def prompt_with(self, messages: list[Any], can_think: bool) -> dict[str, Any]:
        return self.prompt_keys() | {
            "messages": messages,
            "modalities": ["text"],
            "mm_processor_kwargs": self._options(can_think),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _options(self, can_think: bool) -> dict[str, Any]:
        options = dict(self.mm_processor_kwargs)
        if self.enable_thinking is not None:
            options[_THINKING] = self.enable_thinking
        for key, value in self.chat_template_kwargs.items():
            if key not in _TEMPLATE_KEYS:
                problem = f"unknown key '{key}'; {suggest(key[:100], _TEMPLATE_KEYS)}"
                raise ApiError(f"chat_template_kwargs: {problem}", "chat_template_kwargs")
            options[_TEMPLATE_KEYS[key]] = value
        check_small("mm_processor_kwargs", options)
        name, effort = self.effort()
        wants_thought = effort not in (None, "none", "minimal")
        if not can_think and options.pop(_THINKING, False):
            self.unheeded.append(_THINKING)
        if effort and wants_thought != (can_think and options.setdefault(_THINKING, wants_thought)):
            self.unheeded.append(name)
        return options


def structured_outputs(form: Mapping[str, Any], place: str) -> dict[str, Any] | None:
    """From OpenAI's format. Chat has its keys under "json_schema", and Responses beside "type"."""
    if (kind := form.get("type", "text" if not form else None)) not in _FORMATS:
        raise ApiError(f"{place}: unknown type {kind!r:.100}; {suggest(kind, _FORMATS)}", place)
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else None
    keys = form.get("json_schema", form)
    if not isinstance(keys, Mapping) or not isinstance(keys.get("schema"), Mapping):
        raise ApiError(f"{place}: 'json_schema' needs a 'schema', as an object", place)
    return {"json": keys["schema"]}


def varied(
    sampling: list[SamplingParams], usual: SamplingParams, count: int
) -> list[list[SamplingParams]]:
    """For each of `count` replies to one prompt. `usual` are the first stage's defaults."""
    if count == 1:
        return [sampling]
    first, *others = sampling
    if "temperature" not in first.model_fields_set and usual.temperature == 0:
        first = first.model_copy(update={"temperature": 1.0})  # Or they would all be the same.
    seed = usual.seed if first.seed is None else first.seed
    if seed in (None, -1):  # Each draws its own.
        return [[first, *others]] * count
    seeds = [seed, *(derive_seed(seed, "choice", index) for index in range(1, count))]
    return [[first.model_copy(update={"seed": own}), *others] for own in seeds]
