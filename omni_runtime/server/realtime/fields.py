"""Checks the objects that a client sends, and words a fault with the protocol's codes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError, model_validator

from ..errors import ApiError, unsupported


class Fields(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """A null stands for the default."""

    nullable: ClassVar[tuple[str, ...]] = ()
    """For these, it is a value."""
    lacking: ClassVar[tuple[str, ...]] = ()
    """They ask for what the server lacks, so they pass only when empty."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in filter(given.get, cls.lacking):
            raise unsupported(key)
        return {
            key: value
            for key, value in given.items()
            if (value is not None or key in cls.nullable) and key not in cls.lacking
        }

    @classmethod
    def read(cls, given: Any, place: str = "") -> Self:
        """`place` is its name in the event."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors(), given, place) from None


def missing(param: str, advice: str = "") -> ApiError:
    return ApiError(f"'{param}' is required{advice}", param, code="missing_required_parameter")


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"{param}: {problem}", param, code=code)


def _refusal(problems: Sequence[Mapping[str, Any]], given: Any, place: str) -> ApiError:
    # A misspelt key also shows up as a missing one; the misspelling is the cause.
    first = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    param = _path(first, given, place)
    if first["type"] == "extra_forbidden":
        return ApiError(f"unknown parameter '{param}'", param, code="unknown_parameter")
    if first["type"] == "missing":
        return missing(param)
    if first["type"] == "union_tag_not_found":
        return missing(f"{param}.type")
    alternatives = (_wanted(each) for each in problems[:4] if _path(each, given, place) == param)
    return invalid(param, ", or ".join(dict.fromkeys(alternatives)))


def _wanted(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "model_type":  # Its own message names our class.
        return "input should be an object"
    message = problem["msg"].removeprefix("Value error, ")
    return message[0].lower() + message[1:]


def _path(problem: Mapping[str, Any], given: Any, path: str) -> str:
    """As the client wrote it, so without the names that pydantic gives to a union's members."""
    for index, key in enumerate(location := problem["loc"], 1):
        if isinstance(given, list) and isinstance(key, int):
            given, path = given[key], f"{path}[{key}]"
        elif isinstance(given, dict) and key in given:
            given, path = given[key], f"{path}.{key}"
        elif index == len(location) and problem["type"] == "missing":
            path = f"{path}.{key}"
    return path.removeprefix(".")
