"""A conversation's items as the prompt of a chat."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..items import Item, Part
from ..settings import CallSettings

_NO_RESULT_YET = "(no result yet)"
_OPENING = "Hello"

_Message = dict[str, Any]


class _Same:
    """Media are equal only to themselves, so that two prompts are compared at no cost."""

    def __init__(self, media: Any) -> None:
        self.media = media

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.media is self.media

    def __hash__(self) -> int:
        return id(self.media)


def chat_prompt(items: Sequence[Item], settings: CallSettings, takes_sound: bool) -> dict[str, Any]:
    """A turn with nothing in it is left out, and turns of one speaker in a row become one."""
    messages: list[_Message] = []
    system = [{"role": "system", "content": [_text(settings.system)]}] if settings.system else []
    for message in [*system, *_messages(items, takes_sound)]:
        before = messages[-1] if messages else {}
        if before.get("role") == message["role"] != "tool" and "tool_calls" not in before:
            messages[-1] = message | {"content": before["content"] + message["content"]}
        else:
            messages.append(message)
    if all(message["role"] == "system" for message in messages):  # It is to speak first.
        messages.append({"role": "user", "content": [_text(_OPENING)]})
    return {
        "messages": [message | {"content": message["content"] or ""} for message in messages],
        "tools": list(settings.tools) or None,
        "tool_choice": settings.tool_choice if settings.tools else None,
        "parallel_tool_calls": settings.parallel_tool_calls if settings.tools else None,
    }


def comparable(prompt: dict[str, Any]) -> list[Any]:
    """Its messages, in a form that `==` can take."""

    def parts(message: _Message) -> list[Any]:
        return [part.get("text") or _Same(part[part["type"]]) for part in message["content"]]

    return [message | {"content": parts(message)} for message in prompt["messages"]]


def says_something(item: Item, takes_sound: bool) -> bool:
    return item.kind != "message" or any(_content(item, takes_sound))


def _messages(items: Sequence[Item], takes_sound: bool) -> Iterator[_Message]:
    """Templates want each result right after its call, so a call waits for its result's place."""
    calls = {item.call_id: item for item in items if item.kind == "tool_call"}
    pending = calls.keys() - {item.call_id for item in items if item.kind == "tool_result"}
    for is_message, run in itertools.groupby(items, lambda item: item.kind == "message"):
        if is_message:
            contents = ((item.role, list(_content(item, takes_sound))) for item in run)
            yield from ({"role": role, "content": parts} for role, parts in contents if parts)
            continue
        results = {
            item.call_id: item.text if item.kind == "tool_result" else _NO_RESULT_YET
            for item in run
            if item.call_id in calls and (item.kind == "tool_result" or item.call_id in pending)
        }
        if results:
            made = [_call(calls[call_id]) for call_id in results]
            yield {"role": "assistant", "content": [], "tool_calls": made}
        for call_id, result in results.items():
            content = [_text(result)] if result else []
            yield {"role": "tool", "tool_call_id": call_id, "content": content}


def _content(item: Item, takes_sound: bool) -> Iterator[dict[str, Any]]:
    for part in item.parts:
        if _goes_as_media(item, part, takes_sound):
            yield {"type": part.kind, part.kind: part.media, "detail": part.detail}
        elif part.text and not part.text.isspace():
            yield _text(part.text)


def _goes_as_media(item: Item, part: Part, takes_sound: bool) -> bool:
    is_taken = part.kind == "image" or (takes_sound and item.role == "user")
    return is_taken and part.media is not None


def _text(text: str | None) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _call(item: Item) -> dict[str, Any]:
    function = {"name": item.name, "arguments": item.text}
    return {"id": item.call_id, "type": "function", "function": function}
