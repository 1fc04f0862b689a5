"""What a model is told of tools, if its chat template has no words for them.

The wording for the plain format was chosen on small models; benchmarks/tool_choice.py scores it.
It depends on the tools alone, so every turn of a chat begins with the same tokens.
"""

import json
from itertools import zip_longest
from typing import Any

from .formats import PLAIN, CallFormat

_Json = dict[str, Any]

_CHAT = [
    ("Hello!", "Hello! How can I help you?"),
    ("What is the longest river in Africa?", "The longest river in Africa is the Nile."),
    (
        "Tell me something about owls.",
        "Owls are birds that hunt at night, and they fly almost without a sound.",
    ),
    ("Thank you!", "You're welcome!"),
]


def part(text: str) -> _Json:
    return {"type": "text", "text": text}


def opening(form: CallFormat, functions: list[_Json], system: list[_Json]) -> list[_Json]:
    """The first messages. `system` is the content of the caller's system message."""
    lead = system if any(each.get("text") != "" for each in system) else [part(_ASSISTANT)]
    told = _plain(functions) if form is PLAIN else _tagged(form, functions)
    return [{"role": "system", "content": _glued(lead, [part(f"\n\n{told}")])}]


_ASSISTANT = "You are a helpful assistant."


def results(form: CallFormat, named: list[tuple[str | None, list[_Json]]]) -> list[_Json]:
    """The content of the turn that brings some functions' results."""
    parts: list[_Json] = []
    for name, content in named:
        before, after = "<tool_response>\n", "\n</tool_response>"
        if form is PLAIN:
            before, after = f"Result of {name or 'the call'}: ", ""
        parts = _glued(parts, [part("\n" * bool(parts) + before)], content, [part(after)])
    return parts


def _glued(*runs: list[_Json]) -> list[_Json]:
    """Where two runs meet in text, it becomes one part. A template may set parts apart."""
    parts: list[_Json] = []
    for first, *rest in filter(None, runs):
        if parts and "text" in parts[-1] and "text" in first:
            first = part(parts.pop()["text"] + first["text"])
        parts += [first, *rest]
    return parts


def _tagged(form: CallFormat, functions: list[_Json]) -> str:
    listed = (
        json.dumps({"type": "function", "function": f}, ensure_ascii=False) for f in functions
    )
    lines = ["# Tools", "", "These functions are there for you to call:", "<tools>", *listed]
    lines += ["</tools>", "", "Call one only if the request needs it. Write each call like this:"]
    return "\n".join([*lines, form.written("<its name>", "<its arguments, as a JSON object>")])


def _plain(functions: list[_Json]) -> str:
    lines = ["You can call these functions:"]
    calls = []
    for function in functions:
        properties = function.get("parameters", {}).get("properties")
        names = list(properties) if isinstance(properties, dict) else []
        purpose = function.get("description", "")
        lines.append(f"- {function['name']}({', '.join(names)}): {purpose}")
        arguments = json.dumps({name: name for name in names}, ensure_ascii=False)
        calls.append((purpose, PLAIN.written(function["name"], arguments)))
    pattern = PLAIN.written("name", "{arguments}")
    lines.append(f"If a function does what the user asks, reply only with {pattern}")
    lines += ["Otherwise, answer in words.", "", "Examples:"]
    examples = [each for pair in zip_longest(_CHAT[:-1], calls) for each in pair if each]
    lines += [f"User: {asked}\nAssistant: {said}" for asked, said in (*examples, _CHAT[-1])]
    return "\n".join(lines)
