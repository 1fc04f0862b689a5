"""How a stage chooses tokens and when it stops."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
)

from ..errors import InputError, first_problem
from .structured_outputs import StructuredOutputsParams, parse_structured_outputs

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Text = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Form = Annotated[
    StructuredOutputsParams | None,
    PlainValidator(parse_structured_outputs),
    PlainSerializer(lambda form: form and form.given()),
]


class SamplingParams(BaseModel):
    """Sampling settings, named as in vLLM. A field left unset takes the deploy file's value."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    n: Literal[1] = 1
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**63)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    min_tokens: _Count = 0
    repetition_penalty: float = Field(default=1.0, gt=0)
    loop_penalty: float | None = Field(default=None, ge=0, le=10)
    """None leaves it to the model. It is 0 for a caller who sets `repetition_penalty` alone."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    stop: list[_Text] = []
    stop_token_ids: list[_TokenId] = []
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=100)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=100)
    logit_bias: dict[_TokenId, float] | None = None
    allowed_token_ids: Annotated[list[_TokenId], Field(min_length=1)] | None = None
    bad_words: list[_Text] = []
    structured_outputs: _Form = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    extra_args: dict[str, Any] | None = None

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _input_error(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise _input_error(error) from None

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    def clone(self) -> Self:
        return self.model_copy(deep=True)

    def _given(self) -> dict[str, Any]:
        """The fields that were set, counting lists that were appended to."""
        return self.model_dump(exclude_unset=True) | self.model_dump(exclude_defaults=True)


def _input_error(error: ValidationError) -> InputError:
    return InputError(f"sampling parameters: {first_problem(error, SamplingParams)[1]}")


def with_defaults(params: SamplingParams | None, defaults: SamplingParams) -> SamplingParams:
    """A new object with the fields set in `params`, and the rest from `defaults`."""
    given = params._given() if params else {}
    merged = SamplingParams(**(defaults._given() | given))
    if merged.max_tokens is not None and merged.min_tokens > merged.max_tokens:
        if "min_tokens" not in given:
            merged.min_tokens = merged.max_tokens
        elif "max_tokens" not in given:
            merged.max_tokens = merged.min_tokens
        else:
            raise InputError(
                f"sampling parameters: min_tokens ({merged.min_tokens}) is above "
                f"max_tokens ({merged.max_tokens})"
            )
    for layer in (given, defaults._given()):
        if layer.get("loop_penalty") is not None:
            break
        if "repetition_penalty" in layer:
            merged.loop_penalty = 0
    if merged.stop and not merged.detokenize:
        raise InputError("sampling parameters: stop strings need detokenize=True")
    return merged


def derive_seed(seed: int | None, *purpose: int | str) -> int:
    """An independent 63-bit seed for one use of a request's seed."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
