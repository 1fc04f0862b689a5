"""One response, built up by the events that a stream of it has."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....request.outputs import OmniRequestOutput
from ...errors import ApiError
from ...transport.encoding import LongJson
from ...transport.spool import SpooledList
from ..choices import CallPiece, Choice, Usage, Words, logprobs_of
from .store import item_id

Event = dict[str, Any]

# By an item's kind: the start of its id, the name of its text's events, and that text's key.
_KINDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
}


@dataclass
class _Item:
    kind: str
    id: str
    index: int
    about_call: dict[str, str]
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: SpooledList | None = None

    def listed_logprobs(self) -> Any:
        return LongJson(self.logprobs) if self.logprobs else []

    def part(self) -> dict[str, Any]:
        part: dict[str, Any] = {"type": _KINDS[self.kind][1], "text": "".join(self.texts)}
        if self.kind == "text":
            part |= {"annotations": [], "logprobs": self.listed_logprobs()}
        return part

    def shown(self) -> dict[str, Any]:
        head = {"id": self.id, "status": self.status}
        if self.kind == "call":
            arguments = "".join(self.texts)
            return head | {"type": "function_call", **self.about_call, "arguments": arguments}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}


class ResponseBuilder:
    def __init__(self, response_id: str, repeated: dict[str, Any], num_logprobs: int | None):
        self.id, self._num_logprobs = response_id, num_logprobs
        self._fields = {"id": response_id, "object": "response", "created_at": int(time.time())}
        self._fields |= repeated | {"status": "in_progress"}
        self._fields |= dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        self._choice, self._items = Choice(), list[_Item]()
        self._waiting_logprobs: list[dict[str, Any]] = []
        """Of tokens whose text is held back, as half a character is."""
        self._num_events = 0

    def response(self) -> dict[str, Any]:
        return self._fields | {"output": [item.shown() for item in self._items]}

    def take(self, delta: OmniRequestOutput) -> Iterator[Event]:
        pieces = self._choice.take(delta)
        if not self._num_events:
            self._fields |= {"heard": delta.heard} if delta.heard else {}
            yield self._event("response.created", response=self.response())
            yield self._event("response.in_progress", response=self.response())
        self._waiting_logprobs += logprobs_of(delta.outputs[0], self._num_logprobs, [])
        for piece in pieces:
            if isinstance(piece, CallPiece):
                if piece.is_first:
                    yield from self._open("call", call_id=piece.call.id, name=piece.call.name)
                yield from self._add(piece.call.arguments)
            elif isinstance(piece, Words):
                if not self._items or self._items[-1].kind != piece.kind:
                    yield from self._open(piece.kind)
                yield from self._add(piece.text)
        if delta.finished:
            yield from self._finish()

    def fail(self, error: ApiError) -> Iterator[Event]:
        """The types have the error's keys in the event. OpenAI and its clients nest them."""
        keys = {"code": error.code, "message": str(error), "param": error.param}
        yield self._event("error", **keys, **error.body())
        for item in self._items:
            item.status = "incomplete" if item.status == "in_progress" else item.status
        cause = {"code": "server_error", "message": str(error)}
        self._fields |= {"status": "failed", "error": cause}
        yield self._event("response.failed", response=self.response())

    def close(self) -> None:
        """From now on, the response has no logprobs."""
        for item in self._items:
            if item.logprobs is not None:
                item.logprobs.close()
                item.logprobs = None

    def _open(self, kind: str, **about_call: str) -> Iterator[Event]:
        yield from self._end_item("completed")
        index = len(self._items)
        item = _Item(kind, item_id(_KINDS[kind][0], self.id, index), index, about_call)
        if kind == "text" and self._num_logprobs is not None:
            item.logprobs = SpooledList()
        self._items.append(item)
        yield self._event("response.output_item.added", output_index=index, item=item.shown())
        if kind != "call":
            yield self._item_event("content_part.added", part=item.part())

    def _add(self, text: str) -> Iterator[Event]:
        item, logprobs = self._items[-1], self._waiting_logprobs
        self._waiting_logprobs = []
        if item.logprobs is not None:
            item.logprobs.extend(logprobs)
        if text:
            item.texts.append(text)
            more = {"logprobs": logprobs} if item.kind == "text" else {}
            yield self._item_event(f"{_KINDS[item.kind][1]}.delta", delta=text, **more)

    def _end_item(self, status: str) -> Iterator[Event]:
        if not self._items:
            return
        item = self._items[-1]
        item.status, (_, name, key) = status, _KINDS[item.kind]
        whole: dict[str, Any] = {key: "".join(item.texts)}
        if item.kind == "text":
            whole["logprobs"] = item.listed_logprobs()
        elif item.kind == "call":
            whole["name"] = item.about_call["name"]
        yield self._item_event(f"{name}.done", **whole)
        if item.kind != "call":
            yield self._item_event("content_part.done", part=item.part())
        yield self._event("response.output_item.done", output_index=item.index, item=item.shown())

    def _finish(self) -> Iterator[Event]:
        reasons = self._choice.ending
        status = "incomplete" if reasons["finish_reason"] == "length" else "completed"
        if status == "completed" and all(item.kind == "reasoning" for item in self._items):
            yield from self._open("text")  # Clients take a reply without one for a turn to come.
        yield from self._end_item(status)
        self._fields |= {"status": status, "stop_reason": reasons["stop_reason"]}
        self._fields["usage"] = Usage.of([self._choice]).of_response()
        if status == "incomplete":
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._fields["completed_at"] = int(time.time())
        yield self._event(f"response.{status}", response=self.response())

    def _item_event(self, kind: str, **keys: Any) -> Event:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": item.index}
        place |= {} if item.kind == "call" else {"content_index": 0}
        return self._event(f"response.{kind}", **place, **keys)

    def _event(self, kind: str, **keys: Any) -> Event:
        self._num_events += 1
        return {"type": kind, "sequence_number": self._num_events - 1, **keys}
