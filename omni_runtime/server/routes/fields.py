"""Reads a request's fields, and refuses those that ask for what the server lacks."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from ...errors import InputError, first_problem, suggest
from ...request.sampling_params import SamplingParams
from ..errors import ApiError, unsupported
from ..transport.budget import FREE_BYTES

Voice = str | dict[Literal["id"], str]

# Parsing holds the interpreter's lock, and a small value takes far more memory than its text.
_MAX_JSON_MARKS = 500_000
# Checking them holds it too, for some 10 µs each if they are wrong.
_MAX_JSON_VALUES = 20_000
_SLICE_BYTES = 2**20
_MAX_LIST_SIZE = 4096  # These lists are gone through at each step, which all requests share.


class Fields(BaseModel, extra="forbid", allow_inf_nan=False):
    """A null counts as not given."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """They would not change the result."""
    hints: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """They would change only its style. With a value other than these, they are `unheeded`."""
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Without them it would be wrong, so each passes only with a value that asks for nothing."""
    _unheeded: list[str] = PrivateAttr(default_factory=list)

    @property
    def unheeded(self) -> list[str]:
        """The client is told of these."""
        return self._unheeded

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        values, unheeded = {}, []
        for key, value in given.items():
            if value is None or key in cls.ignored:
                continue
            if key in cls.hints:
                unheeded += [] if value in cls.hints[key] else [key]
            elif key not in cls.lacking:
                values[key] = value
            elif value not in (neutral := cls.lacking[key]):
                other = f", or give {pydantic_core.to_json(neutral[0]).decode()}" if neutral else ""
                raise unsupported(key, f"leave it out{other}")
        try:
            request = cls.model_validate(values)
        except ValidationError as error:
            param, problem = first_problem(error, cls)
            raise ApiError(problem, param) from None
        request.unheeded.extend(unheeded)
        return request

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        return cls.read(read_json_object(body))


class PromptFields(Fields):
    """What every request to the stages has."""

    model: str | None = None
    timeout: float | None = Field(default=None, gt=0)
    user: Any = None
    safety_identifier: Any = None
    cache_salt: str | None = None

    def prompt_keys(self) -> dict[str, Any]:
        """An application's users share its key, so each name that it has for them is a salt."""
        salt = [self.cache_salt, self.user, self.safety_identifier]
        return {"timeout": self.timeout, "cache_salt": salt}


def check_small(name: str, options: Mapping[str, Any] | None) -> None:
    """They are kept to the request's end, long after its share of memory is given back."""
    if options and len(pydantic_core.to_json(options)) > FREE_BYTES:
        raise ApiError(f"'{name}' may have {FREE_BYTES:,} bytes", name)


def read_json_object(body: bytes) -> dict[str, Any]:
    too_many = f"the body has more than {_MAX_JSON_VALUES:,} values"
    if len(body) > _MAX_JSON_MARKS and _most_values(body) > _MAX_JSON_MARKS:
        raise ApiError(too_many, status=413)
    try:
        values = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ApiError("the body must be a JSON object")
    if _has_too_many_values(values):
        raise ApiError(too_many, status=413)
    return values


def _has_too_many_values(outermost: dict[str, Any]) -> bool:
    found: list[Any] = [outermost]
    for value in found:
        if isinstance(value, dict | list):
            found += value.values() if isinstance(value, dict) else value
            if len(found) > _MAX_JSON_VALUES:
                return True
    return False


def _most_values(body: bytes) -> int:
    """Every value but the outermost follows one of these marks."""
    return sum(
        body.count(mark, at, at + _SLICE_BYTES)
        for at in range(0, len(body), _SLICE_BYTES)
        for mark in b",[:"
        if body.find(mark, at, at + _SLICE_BYTES) >= 0  # Far faster, and base64 has none.
    )


def sampling_params(values: Mapping[str, Any]) -> SamplingParams:
    for key in values.keys() - SamplingParams.model_fields.keys():
        hint = suggest(key[:100], SamplingParams.model_fields)
        raise InputError(f"sampling parameters: unknown key '{key}'; {hint}")
    given = {key: value for key, value in values.items() if value is not None}
    if given.get("top_p") == 0:  # For OpenAI, it leaves only the likeliest token.
        given |= {"top_p": 1, "temperature": 0}
    if isinstance(stop := given.get("stop"), str | list):
        given["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
    params = SamplingParams(**given)
    if params.prompt_logprobs is not None:
        raise unsupported("prompt_logprobs")
    check_small("extra_args", params.extra_args)
    sizes = {key: sum(map(len, getattr(params, key))) for key in ("stop", "bad_words")}
    for key in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        sizes[key] = len(getattr(params, key) or ())
    for key, size in sizes.items():
        if size > _MAX_LIST_SIZE:
            raise ApiError(f"'{key}' may hold {_MAX_LIST_SIZE:,} characters or ids in all", key)
    return params
