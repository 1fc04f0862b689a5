"""The body of POST /v1/responses, read into a prompt and sampling values."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from ....request.sampling_params import SamplingParams
from ..fields import check_small
from ..reply_fields import ConversationFields, Effort, structured_outputs
from .items import chat_messages

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class _Text(BaseModel, extra="forbid"):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(BaseModel):
    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: str | None = None


class ResponseRequest(ConversationFields):
    ignored: ClassVar = frozenset(
        {"service_tier", "access_programs", "storage_routing", "background_options", "image"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"max_tool_calls"}  # It counts only calls of the tools that OpenAI runs itself.
    )
    hints: ClassVar = {"context_management": ([],)}
    lacking: ClassVar = {"background": (False,), "conversation": (), "prompt": (), "moderation": ()}

    input: str | list[Any] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default={})
    include: list[str] = Field(default=[])
    max_output_tokens: int | None = Field(default=None, ge=1)
    top_logprobs: int = Field(default=0, ge=0, le=20)
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()

    @field_validator("tools")
    @classmethod
    def _flat(cls, tools: list[Any]) -> list[Any]:
        """Without the keys that are for OpenAI's own runner of tools, and not for the model."""
        return [_flat_function(tool) for tool in tools]

    @property
    def items(self) -> list[Any]:
        is_text = isinstance(self.input, str)
        return [{"role": "user", "content": self.input}] if is_text else list(self.input)

    @property
    def num_logprobs(self) -> int | None:
        is_asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_asked else None

    def effort(self) -> tuple[str, Effort | None]:
        return "reasoning.effort", self.reasoning.effort

    def sampling(self) -> list[SamplingParams]:
        return self.sampling_with(
            max_tokens=self.max_output_tokens,
            logprobs=self.num_logprobs,
            structured_outputs=structured_outputs(self.text.format or {}, "text.format"),
        )

    def prompt(self, earlier: list[Any], items: list[Any], can_think: bool) -> dict[str, Any]:
        hints = {
            "text.verbosity": self.text.verbosity not in (None, "medium"),
            "reasoning.summary": self.reasoning.summary or self.reasoning.generate_summary,
            "reasoning.mode": self.reasoning.mode not in (None, "standard"),
        }
        self.unheeded.extend(name for name, is_given in hints.items() if is_given)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self.prompt_with(system + chat_messages(earlier) + chat_messages(items), can_think)

    def repeated(self, first_stage: SamplingParams) -> dict[str, Any]:
        """The fields that a response has from its request."""
        check_small("metadata", self.metadata)
        check_small("text", text := {"format": self.text.format or {"type": "text"}})
        same = {"model", "instructions", "previous_response_id", "store", "metadata", "truncation"}
        return self.model_dump(include=same | {"max_output_tokens", "top_logprobs"}) | {
            "temperature": first_stage.temperature,
            "top_p": first_stage.top_p,
            "tools": self.tools,
            "tool_choice": _flat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": text,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "background": False,
        }


def _flat_function(tool: Any) -> Any:
    """Anything else is left for the prompt's parser to refuse."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return tool
    if not isinstance(keys := tool.get("function", tool), dict):
        return tool
    return {"type": "function"} | {key: keys.get(key) for key in _FUNCTION_KEYS}


def _flat_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        check_small("tool_choice", choice)
        if isinstance(function := choice.get("function"), dict):
            return {"type": "function", "name": function.get("name")}
    return choice or "auto"
