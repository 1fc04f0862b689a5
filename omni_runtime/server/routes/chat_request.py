"""The body of POST /v1/chat/completions, read into a prompt and sampling values."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from ...request.sampling_params import SamplingParams
from ..errors import ApiError, unsupported
from .audio_formats import AudioFormat
from .fields import Voice
from .reply_fields import MAX_CHOICES, ConversationFields, Effort, structured_outputs


class AudioOptions(BaseModel, extra="forbid"):
    voice: Voice | None = None
    format: AudioFormat | None = None
    ref_audio: str | None = None


class ChatRequest(ConversationFields):
    ignored: ClassVar = frozenset(
        {"metadata", "store", "service_tier", "prediction", "request_id"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    hints: ClassVar = {"verbosity": ("medium",)}
    lacking: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[Any] = Field(min_length=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    modalities: list[Literal["text", "audio"]] | None = Field(default=None, min_length=1)
    audio: AudioOptions = AudioOptions()
    voice: Voice | None = None
    ref_audio: str | None = None
    response_format: dict[str, Any] = Field(default={})
    reasoning_effort: Effort | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def effort(self) -> tuple[str, Effort | None]:
        return "reasoning_effort", self.reasoning_effort

    def sampling(self) -> list[SamplingParams]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs': true", "top_logprobs")
        return self.sampling_with(
            max_tokens=self.max_completion_tokens,
            logprobs=self.num_logprobs,
            structured_outputs=structured_outputs(self.response_format, "response_format"),
        )

    def prompt(self, transcripts: Mapping[str, str], can_think: bool) -> dict[str, Any]:
        messages = [
            _with_words(message, f"messages[{index}]", transcripts)
            for index, message in enumerate(self.messages)
        ]
        return self.prompt_with(messages, can_think)


def _with_words(message: Any, place: str, transcripts: Mapping[str, str]) -> Any:
    """An earlier spoken reply goes back to the model as its transcript."""
    if not isinstance(message, dict):
        return message
    if message.get("function_call"):
        raise unsupported(f"{place}.function_call", "send it in 'tool_calls'")
    if message.get("content") or (audio := message.get("audio")) is None:
        return message
    if not isinstance(audio, dict):
        raise ApiError(f"{place}.audio must be an object with an 'id'", f"{place}.audio")
    words = audio.get("transcript") or transcripts.get(str(audio.get("id")))
    if words is None and not message.get("tool_calls"):
        raise ApiError(
            f"{place}: this server has no spoken reply with the id {audio.get('id')!r}, or no "
            "longer; send its transcript as 'content'",
            f"{place}.audio.id",
            code="audio_not_found",
        )
    return message | {"content": words if isinstance(words, str) else None}
