"""The errors that callers can catch, and the helpers that word them."""

import difflib
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError


class InputError(ValueError):
    """A prompt, its media or its sampling values cannot be used. The engine stays usable."""


class ConfigError(ValueError):
    """A deploy file, a constructor keyword, a checkpoint or the machine's layout is unusable."""


class EngineGenerateError(RuntimeError):
    """A stage failed on a request. The engine stays usable."""


class EngineDeadError(RuntimeError):
    """A stage did not start or is gone, or the engine was closed."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid spelling, or else all of them."""
    choices = sorted(set(valid))
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return f"valid: {', '.join(choices) or 'none'}"


def first_problem(error: ValidationError, model: type[BaseModel]) -> tuple[str, str]:
    """The top-level key at fault, and one line that says what is wrong with it."""
    problems = error.errors()
    # A misspelt key also shows up as a missing one; the misspelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    location = problem["loc"]
    key = str(location[0]) if location else ""
    if problem["type"] == "extra_forbidden" and len(location) == 1:
        valid = [field.alias or name for name, field in model.model_fields.items()]
        return key, f"unknown key '{key}'; {suggest(key, valid)}"
    if problem["type"] == "missing":
        return key, f"'{key}' is required"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "value_error":
        return key, f"{key}: {message}" if key else message
    return key, f"{key}: {message[0].lower()}{message[1:]}, not {problem['input']!r}"
