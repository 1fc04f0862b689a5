"""The grammar of a function's arguments."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omni_runtime.engine.sampling.json_schema import json_rule
from omni_runtime.errors import naming
from omni_runtime.stage import InputError

_NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
_MAX_DEPTH = 16


def arguments_rule(function: dict[str, Any]) -> str:
    """A strict function's schema is kept or refused. Of another's, as much is kept as can be."""
    schema = function.get("parameters") or _NOTHING
    if schema.get("properties") == {} and schema.keys().isdisjoint(("patternProperties", "$ref")):
        schema = {"additionalProperties": False} | schema
    if function.get("strict"):
        with naming(f"tool '{function['name']}'"):
            if schema.get("type", "object") != "object":
                raise InputError("the 'type' of its parameters must be 'object'")
            return json_rule(schema | {"type": "object"})
    for looser in _ever_looser(schema):
        with suppress(InputError):
            return json_rule(looser | {"type": "object"})
    return json_rule({"type": "object"})


def _ever_looser(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield schema
    yield _outline(schema, _MAX_DEPTH)
    yield _outline(schema, 1)
    yield _outline(schema, 0)


def _outline(schema: Any, depth: int) -> dict[str, Any]:
    """Only the types, names and choices, to this depth."""
    if not isinstance(schema, dict) or depth < 0:
        return {}
    kept = {key: schema[key] for key in ("type", "enum", "const", "required") if key in schema}
    for key in ("properties", "$defs", "definitions"):
        if isinstance(inner := schema.get(key), dict):
            kept[key] = {name: _outline(each, depth - 1) for name, each in inner.items()}
    for key in ("items", "additionalProperties"):
        if key in schema:
            kept[key] = schema[key] is not False and _outline(schema[key], depth - 1)
    if isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        kept["anyOf"] = [_outline(branch, depth - 1) for branch in branches]
    if depth > 1 and "$ref" in schema:
        kept["$ref"] = schema["$ref"]
    return kept
