"""Sets a chat's tools, calls and results in the messages that a chat template takes."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from omni_runtime.stage import InputError, Tools

from ...families.text_guard import TextGuard
from . import wording
from .dialect import Dialect
from .formats import BETWEEN_CALLS

Message = dict[str, Any]


def has_calls(messages: list[Message] | None) -> bool:
    return any("tool_calls" in message for message in messages or ())


class History:
    """It is given messages whose `content` is protected already, and protects the rest."""

    def __init__(self, dialect: Dialect, guard: TextGuard) -> None:
        self._dialect, self._form, self._guard = dialect, dialect.form, guard

    def for_template(
        self, messages: list[Message], tools: Tools | None, usual_system: str
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages, and the options that go with them."""
        try:
            # A model that is shown tools which it may not call tries all the same.
            shown = tools.functions().values() if tools and tools.allowed else ()
            functions = [self._protected(function) for function in shown]
            messages = [self._with_calls_read(message) for message in messages]
        except RecursionError:
            raise InputError("a tool or a call is nested too deeply") from None
        if self._dialect.is_in_template:
            if self._form.is_whole_reply:
                messages = list(_one_call_a_turn(messages))
            listed = [{"type": "function", "function": function} for function in functions]
            return messages, {"tools": listed} if listed else {}
        if functions or has_calls(messages):
            messages = list(self._as_text(messages))
        if functions:
            messages = self._described(messages, functions, usual_system)
        return messages, {}

    def _protected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._protected(key): self._protected(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._protected(each) for each in value]
        return self._guard.protect(value) if isinstance(value, str) else value

    def _with_calls_read(self, message: Message) -> Message:
        """In transformers' form, where `arguments` is a dict."""
        beside = {key: value for key, value in message.items() if key not in ("role", "content")}
        if "tool_calls" in beside:
            beside["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": _read(call["arguments"])},
                }
                for call in beside["tool_calls"]
            ]
        return message | self._protected(beside)

    def _as_text(self, messages: list[Message]) -> Iterator[Message]:
        """A run of results becomes one turn of the user's."""
        names: dict[str, str] = {}
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if not is_result:
                for message in run:
                    calls = message.get("tool_calls", ())
                    names |= {call["id"]: call["function"]["name"] for call in calls}
                    yield self._with_calls_written(message) if calls else message
                continue
            results = [
                (names.get(each.get("tool_call_id", "")) or each.get("name"), each["content"])
                for each in run
            ]
            yield {"role": "user", "content": wording.results(self._form, results)}

    def _with_calls_written(self, message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = BETWEEN_CALLS.join(
            self._form.written(each["name"], json.dumps(each["arguments"], ensure_ascii=False))
            for each in functions
        )
        said = [part for part in message["content"] if part.get("text") != ""]
        return {"role": message["role"], "content": [*said, wording.part(calls)]}

    def _described(
        self, messages: list[Message], functions: list[Message], usual_system: str
    ) -> list[Message]:
        has_system = messages[0]["role"] == "system"
        own = messages[0]["content"] if has_system else [wording.part(usual_system)]
        return [*wording.opening(self._form, functions, own), *messages[has_system:]]


def _read(arguments: str) -> Any:
    """Those that are not JSON, as of a call that was cut short, stay as text."""
    try:
        value = json.loads(arguments or "{}")
        json.dumps(value, ensure_ascii=False).encode()
    except ValueError:
        return arguments
    return value


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Llama's template refuses more. Each call is followed by its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            calls = message.get("tool_calls", ())
            waiting = [message | {"tool_calls": [call]} for call in calls]
            if calls:
                continue
        elif waiting:
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            wanted = message.get("tool_call_id")
            yield waiting.pop(ids.index(wanted) if wanted in ids else 0)
        yield message
    yield from waiting
