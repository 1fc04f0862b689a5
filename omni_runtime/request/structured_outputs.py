"""The form that a caller asks a reply to have. The engine checks a schema's keywords."""

import json as json_text
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pydantic import BaseModel, PydanticUserError

from ..errors import InputError, suggest

MAX_CHARACTERS = 200_000


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Named as in vLLM. Exactly one field is set."""

    json: Mapping[str, Any] | str | type[BaseModel] | None = None
    """A JSON Schema, its text, or a pydantic model. It is kept as text, which no one can change."""
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None

    def __post_init__(self) -> None:
        if len(given := self.given()) != 1:
            found = " and ".join(given) or "none"
            raise InputError(f"give one of {', '.join(_KINDS)}, not {found}")
        if self.json is not None:
            object.__setattr__(self, "json", schema_text(self.json))
        elif self.regex is not None:
            if not isinstance(self.regex, str):
                raise InputError("'regex' must be a string")
            _check_text("'regex'", self.regex)
        elif self.choice is not None:
            is_list = isinstance(self.choice, list | tuple) and self.choice
            if not is_list or not all(isinstance(option, str) for option in self.choice):
                raise InputError("'choice' must be a list of one or more strings")
            object.__setattr__(self, "choice", list(self.choice))
            _check_text("'choice'", "|".join(self.choice))
        elif self.json_object is not True:
            raise InputError("'json_object' must be true")

    def given(self) -> dict[str, Any]:
        values = {kind: getattr(self, kind) for kind in _KINDS}
        values["json_object"] = self.json_object or None
        return {kind: value for kind, value in values.items() if value is not None}


_KINDS = [field.name for field in fields(StructuredOutputsParams)]


def parse_structured_outputs(value: Any) -> StructuredOutputsParams | None:
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise InputError(f"it must be a mapping with one of {', '.join(_KINDS)}")
    for key in value:
        if key not in _KINDS:
            raise InputError(f"unknown key '{str(key)[:100]}'; {suggest(key, _KINDS)}")
    return StructuredOutputsParams(**value)


def schema_text(schema: Any) -> str:
    """With its keys in their order, which is that of the reply's."""
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            _check_text("the schema", schema)
            schema = json_text.loads(schema)
        if not isinstance(schema, Mapping):
            raise InputError("the schema must be a JSON object, its text, or a pydantic model")
        text = json_text.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except InputError:
        raise
    except RecursionError:
        raise InputError("the schema is nested too deeply") from None
    except (TypeError, ValueError, PydanticUserError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    _check_text("the schema", text)
    return text


def _check_text(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} is too large: it may have {MAX_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a surrogate pair") from None
