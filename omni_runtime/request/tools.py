"""The functions that a prompt offers to the model, and the calls that it makes of them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError, naming, suggest

TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls")
_MODES = ("auto", "none", "required")
_MAX_TOOLS, _MAX_NAME_LENGTH, _MAX_CHARACTERS = 512, 256, 1_000_000


@dataclass(frozen=True)
class ToolCall:
    """A call of a function. In a stream it is a piece of one, with the new part of `arguments`."""

    index: int
    """Its position among the reply's calls."""
    id: str
    """A stage leaves it empty, and the runtime fills it in."""
    name: str
    arguments: str
    """JSON text."""


@dataclass(frozen=True)
class Tools:
    definitions: dict[str, str]
    """By name, each function's `name`, `description`, `parameters` and `strict`, as JSON text."""
    allowed: list[str]
    """The names of those that this reply may call."""
    required: bool = False
    parallel: bool = True

    def functions(self) -> dict[str, dict[str, Any]]:
        return {name: json.loads(text) for name, text in self.definitions.items()}


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        replace(own[0], arguments="".join(piece.arguments for piece in own))
        for own in by_index.values()
    ]


def parse_tools(values: Mapping[str, Any]) -> Tools | None:
    """From a prompt's `TOOL_KEYS`. None if it offers no tool."""
    given, parallel = values.get("tools", []), values.get("parallel_tool_calls", True)
    if not isinstance(given, list | tuple) or len(given) > _MAX_TOOLS:
        raise InputError(f"'tools' must be a list of at most {_MAX_TOOLS} functions")
    if not isinstance(parallel, bool):
        raise InputError(f"'parallel_tool_calls' must be true or false, not {parallel!r:.100}")
    definitions: dict[str, str] = {}
    for index, tool in enumerate(given):
        with naming(f"tool {index}"):
            function = _function(tool)
            if function["name"] in definitions:
                raise InputError(f"an earlier tool is named '{function['name']}' too")
            definitions[function["name"]] = _definition(function)
    if sum(map(len, definitions.values())) > _MAX_CHARACTERS:
        raise InputError(f"'tools' is too large: it may have {_MAX_CHARACTERS:,} characters")
    with naming("'tool_choice'"):
        tools = _chosen(Tools(definitions, [*definitions], False, parallel), values)
    return tools if definitions else None


def parse_calls(given: Any) -> list[dict[str, str]]:
    """An earlier reply's calls: each has an `id`, a `name`, and `arguments` as text."""
    if not isinstance(given, list | tuple):
        raise InputError(f"'tool_calls' must be a list, not {type(given).__name__}")
    calls = []
    for index, entry in enumerate(given):
        with naming(f"call {index}"):
            call = vars(entry) if isinstance(entry, ToolCall) else entry
            function = _function(call)
            arguments = function.get("arguments", "")
            if not isinstance(arguments, str):
                arguments = _as_json(arguments, "'arguments'")
            if not isinstance(call_id := call.get("id") or "", str):
                raise InputError(f"'id' must be a string, not {type(call_id).__name__}")
            calls.append({"id": call_id, "name": function["name"], "arguments": arguments})
            _as_json(calls[-1], "it")
    return calls


def _function(entry: Any) -> dict[str, Any]:
    """OpenAI's chat nests a function's keys under "function". Responses and Realtime do not."""
    if not isinstance(entry, Mapping):
        raise InputError(f"it must be a dict, not {type(entry).__name__}")
    if (kind := entry.get("type") or "function") != "function":
        raise InputError(f"only the type 'function' is supported, not {kind!r:.100}")
    keys = entry.get("function", entry)
    if not isinstance(keys, Mapping):
        raise InputError(f"'function' must be a dict, not {type(keys).__name__}")
    name = keys.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise InputError(f"'name' must be a string of 1 to {_MAX_NAME_LENGTH} characters")
    return {key: value for key, value in keys.items() if key != "type" and value is not None}


def _definition(function: dict[str, Any]) -> str:
    for key, kind, wanted in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema, as a dict"),
        ("strict", bool, "true or false"),
    ):
        if key in function and not isinstance(function[key], kind):
            raise InputError(f"'{key}' must be {wanted}, not {type(function[key]).__name__}")
    return _as_json(function, "it")


def _as_json(value: Any, name: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be written as JSON: {error}") from None
    return text


def _chosen(offered: Tools, values: Mapping[str, Any]) -> Tools:
    mode, named = values.get("tool_choice", "auto"), None
    if isinstance(mode, Mapping) and mode.get("type") == "allowed_tools":
        subset = mode.get("allowed_tools", mode)
        if not isinstance(subset, Mapping) or not isinstance(subset.get("tools"), list | tuple):
            raise InputError("'allowed_tools' must have a list of 'tools'")
        mode, named = subset.get("mode", "auto"), subset["tools"]
    elif isinstance(mode, Mapping):
        mode, named, offered = "required", [mode], replace(offered, parallel=False)
    if mode not in _MODES:
        raise InputError(f"it must be 'auto', 'none', 'required' or a function, not {mode!r:.100}")
    allowed = offered.allowed if named is None else [_function(each)["name"] for each in named]
    if mode == "required" and not (allowed and offered.allowed):
        raise InputError("it demands a call, but there are no 'tools'")
    for name in allowed:
        if name not in offered.definitions:
            raise InputError(f"no tool is named '{name}'; {suggest(name, offered.definitions)}")
    allowed = [] if mode == "none" else list(dict.fromkeys(allowed))
    return replace(offered, allowed=allowed, required=mode == "required")
