"""A response's input items, read into a chat's messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from ....errors import suggest
from ...errors import ApiError, unsupported

_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
# By a part's type, the key that has its words.
_WORDS = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text", "text"), "text"),
    "refusal": "refusal",
}
_PART_TYPES = (*_WORDS, "input_audio", "input_image", "input_file")


def chat_messages(items: Iterable[Any]) -> list[dict[str, Any]]:
    """A reply's reasoning, words and calls are items of their own, and become one message."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        message = _message(item, f"input[{index}]")
        if messages and _continues(messages[-1], message):
            last = messages[-1]
            for key in message.keys() - {"role"}:
                last[key] = last[key] + message[key] if key in last else message[key]
        else:
            messages.append(message)
    return [message for message in messages if message.keys() & {"content", "tool_calls"}]


def _continues(last: Mapping[str, Any], message: Mapping[str, Any]) -> bool:
    if not last["role"] == message["role"] == "assistant":
        return False
    return "tool_calls" in last or "content" not in last or "tool_calls" in message


def _message(item: Any, place: str) -> dict[str, Any]:
    kind = _object(item, place).get("type") or "message"
    if kind == "message":
        return {"role": _string(item, "role", place), "content": _parts(item, "content", place)}
    if kind == "function_call":
        function = {key: _string(item, key, place) for key in ("name", "arguments")}
        call = {"id": _string(item, "call_id", place), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        call_id = _string(item, "call_id", place)
        return {"role": "tool", "tool_call_id": call_id, "content": _parts(item, "output", place)}
    if kind == "reasoning":  # One of OpenAI's own has no content that we can read.
        parts = _parts(item, "content", place) if item.get("content") else []
        return {"role": "assistant", "reasoning_content": "".join(p.get("text", "") for p in parts)}
    problem = f"{place}: items of type {kind!r:.100} are not supported"
    raise ApiError(f"{problem}; {suggest(kind, _ITEM_TYPES)}", f"{place}.type")


def _parts(item: Mapping[str, Any], key: str, place: str) -> list[dict[str, Any]]:
    content, place = item.get(key), f"{place}.{key}"
    if isinstance(content, str) or content == []:
        return [{"type": "text", "text": content or ""}]
    if not isinstance(content, list):
        raise ApiError(f"{place} must be a string or a list of parts", place)
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, place: str) -> dict[str, Any]:
    kind = _object(part, place).get("type")
    if kind not in _PART_TYPES:
        problem = f"{place}: unknown part type {kind!r:.100}; {suggest(kind, _PART_TYPES)}"
        raise ApiError(problem, f"{place}.type")
    if part.get("file_id"):
        raise unsupported(f"{place}.file_id", "this server keeps no files, so send a data URL")
    if kind == "input_image":
        image = {"url": _string(part, "image_url", place), "detail": part.get("detail")}
        return {"type": "image_url", "image_url": image}
    if kind == "input_file":
        data = _string(part, "file_url" if part.get("file_url") else "file_data", place)
        file = {"file_data": data, "filename": part.get("filename")}
        return {"type": "file", "file": file, "detail": part.get("detail")}
    if kind == "input_audio":
        return {"type": kind, kind: _object(part.get(kind), f"{place}.{kind}")}
    return {"type": "text", "text": _string(part, _WORDS[kind], place)}


def _object(value: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ApiError(f"{place} must be an object", place)
    return value


def _string(value: Mapping[str, Any], key: str, place: str) -> str:
    if not isinstance(text := value.get(key), str):
        raise ApiError(f"{place} needs '{key}', as a string", f"{place}.{key}")
    return text
