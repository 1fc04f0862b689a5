"""What a model is told of tools, if its chat template has no words for them.

The wording for the plain format was chosen on small models; benchmarks/tool_choice.py scores it.
It depends on the tools alone, so every turn of a chat begins with the same tokens.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from .formats import PLAIN, CallFormat

_Json = dict[str, Any]

_ASSISTANT = "You are a helpful assistant."
# A small model calls about as often as it has seen calls, so each example of one follows a chat.
_CHATS = [
    (
        "I spent the day with my sister.",
        "That sounds lovely! I hope that the two of you had a good time.",
    ),
    (
        "Who was the first person on the Moon?",
        "The first person on the Moon was Neil Armstrong, who landed there in 1969.",
    ),
    (
        "Tell me something about rain.",
        "Rain is water that falls from clouds, once its drops have grown too heavy to float.",
    ),
    ("I'm new here, nice to meet you.", "Nice to meet you too!"),
    (
        "Make up a line about the sea.",
        "The sea rolls in, silver under the moon, and sings the shore to sleep.",
    ),
]
_AFTER_RESULTS = "\nWhat is the result?"
_LAST_EXAMPLES = [
    ("Order a taxi to the airport.", PLAIN.written("order_taxi", '{"destination": "airport"}')),
    # Its answer has only the result's words, as small models copy any others.
    ('Result of order_taxi: {"car": "blue"}' + _AFTER_RESULTS, "The car is blue."),
    (
        "What is the longest river in Africa?",
        "The longest river in Africa is the Nile, which flows north through Egypt.",
    ),
]
_WORDS = ("Birch", "Cedar", "Maple", "Rowan", "Hazel", "Olive", "Willow", "Alder")
_MOST_ARGUMENTS, _MOST_PURPOSE = 4, 100


def part(text: str) -> _Json:
    return {"type": "text", "text": text}


def opening(form: CallFormat, functions: list[_Json], system: list[_Json]) -> list[_Json]:
    """The first messages. `system` is the content of the caller's system message."""
    lead = system if any(each.get("text") != "" for each in system) else [part(_ASSISTANT)]
    examples = [*_examples(functions), *_LAST_EXAMPLES] if form is PLAIN else []
    told = _plain(functions, len(examples)) if form is PLAIN else _tagged(form, functions)
    messages = [{"role": "system", "content": _glued(lead, [part(f"\n\n{told}")])}]
    for asked, said in examples:  # As turns, since only those show where a reply ends.
        messages += [
            {"role": "user", "content": [part(asked)]},
            {"role": "assistant", "content": [part(said)]},
        ]
    return messages


def results(form: CallFormat, named: list[tuple[str | None, list[_Json]]]) -> list[_Json]:
    """The content of the turn that brings some functions' results."""
    parts: list[_Json] = []
    for name, content in named:
        before, after = "<tool_response>\n", "\n</tool_response>"
        if form is PLAIN:
            before, after = f"Result of {name or 'the call'}: ", ""
        parts = _glued(parts, [part("\n" * bool(parts) + before)], content, [part(after)])
    return _glued(parts, [part(_AFTER_RESULTS)]) if form is PLAIN else parts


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


def _plain(functions: list[_Json], num_examples: int) -> str:
    lines = [
        f"The first {num_examples} exchanges are only examples.",
        "You can call these functions:",
    ]
    for function in functions:
        names, purpose = ", ".join(_properties(function)), function.get("description", "")
        lines.append(f"- {function['name']}({names}): {purpose}")
    pattern = PLAIN.written("name", "{arguments}")
    lines.append(f"If a function does what the user asks, reply only with {pattern}")
    return "\n".join([*lines, "Otherwise, answer in words."])


def _examples(functions: list[_Json]) -> Iterator[tuple[str, str]]:
    """The user names each value, so that the model learns to take them from the request."""
    numbers = count()
    for chat, function in zip(_CHATS, functions, strict=False):
        wanted = list(_properties(function).items())[:_MOST_ARGUMENTS]
        arguments = {name: _some_value(schema, next(numbers)) for name, schema in wanted}
        purpose = (function.get("description", "").strip() or function["name"]).splitlines()[0]
        values = ": " * bool(arguments) + ", ".join(map(str, arguments.values()))
        call = PLAIN.written(function["name"], json.dumps(arguments, ensure_ascii=False))
        yield chat
        yield f"{purpose[:_MOST_PURPOSE].rstrip('.')}{values}.", call


def _properties(function: _Json) -> _Json:
    properties = function.get("parameters", {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def _some_value(schema: Any, number: int) -> Any:
    match schema:
        case {"enum": [first, *_]}:
            return first
        case {"type": "integer" | "number"}:
            return 13 + 3 * number
        case {"type": "boolean"}:
            return True
        case {"type": "array"}:
            return [_some_value(schema.get("items"), number)]
    return _WORDS[number % len(_WORDS)]
