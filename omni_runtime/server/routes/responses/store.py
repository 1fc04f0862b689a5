"""Recent responses, from which a later request can go on. Each is private to its caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pydantic_core
from cachetools import TTLCache

from ...errors import ApiError
from ...transport.encoding import to_json

_LIFETIME_S = 24 * 3600
_ENTRY_BYTES = 600
_Key = tuple[str, str]


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its place, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@dataclass(frozen=True)
class Turn:
    """As JSON, whose size is known. It has only its own input, so a chat grows by its turns."""

    previous_id: str | None
    input: bytes
    response: bytes = b""
    """Empty until the response has ended."""
    output: tuple[bytes, ...] = ()

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(len, (self.input, self.response, *self.output)))

    def items(self) -> list[Any]:
        return [*pydantic_core.from_json(self.input), *map(pydantic_core.from_json, self.output)]


class ResponseStore:
    def __init__(self, max_bytes: int) -> None:
        self._turns: TTLCache[_Key, Turn] = TTLCache(
            max_bytes, _LIFETIME_S, getsizeof=lambda turn: turn.size
        )

    @contextmanager
    def draft(self, caller: str, response_id: str, previous_id: str | None) -> Iterator["Draft"]:
        """A response that does not get to its end leaves nothing."""
        key = caller, response_id
        try:
            yield Draft(self._turns, key, previous_id)
        finally:
            if self._find(*key) is None:
                self._turns.pop(key, None)

    def response(self, caller: str, response_id: str) -> bytes:
        if (turn := self._find(caller, response_id)) is None:
            raise ApiError(_missing("response", response_id), status=404, code="response_not_found")
        return turn.response

    def delete(self, caller: str, response_id: str) -> None:
        self.response(caller, response_id)
        self._turns.pop((caller, response_id), None)

    def conversation(self, caller: str, last_id: str | None) -> list[Turn]:
        """The turns up to this one, each of which is then kept for another day."""
        turns = []
        while last_id:
            if (turn := self._find(caller, last_id)) is None:
                raise ApiError(
                    f"{_missing('response', last_id)}; send the whole conversation as 'input'",
                    "previous_response_id",
                    code="previous_response_not_found",
                )
            self._turns[caller, last_id] = turn
            turns.append(turn)
            last_id = turn.previous_id
        return turns[::-1]

    def item(self, caller: str, wanted: Any, place: str) -> bytes:
        """One of a response's output."""
        prefix, _, rest = str(wanted).partition("_")
        response_id = f"resp_{rest.partition('_')[0]}"
        if turn := self._find(caller, response_id):
            self._turns[caller, response_id] = turn
            for index, item in enumerate(turn.output):
                if item_id(prefix, response_id, index) == wanted:
                    return item
        problem = f"{_missing('item', str(wanted))}; send the item itself"
        raise ApiError(problem, place, 404, "item_not_found")

    def _find(self, caller: str, response_id: str) -> Turn | None:
        turn = self._turns.get((caller, response_id))
        return turn if turn and turn.response else None


class Draft:
    """A response under way. Its input is in the store already, and so within the store's bound."""

    def __init__(self, turns: TTLCache[_Key, Turn], key: _Key, previous_id: str | None) -> None:
        self._turns, self._key, self._previous_id = turns, key, previous_id

    def begin(self, input_items: bytes) -> None:
        self._put(Turn(self._previous_id, input_items))

    def finish(self, response: dict[str, Any]) -> None:
        if turn := self._turns.get(self._key):
            output = tuple(_without_logprobs(item) for item in response["output"])
            self._put(replace(turn, response=_without_logprobs(response), output=output))

    def _put(self, turn: Turn) -> None:
        if turn.size <= self._turns.maxsize:
            self._turns[self._key] = turn


def _without_logprobs(value: Any) -> bytes:
    return to_json(value, fallback=lambda _: [])


def _missing(kind: str, wanted: str) -> str:
    return f"this server has no {kind} with the id '{wanted[:100]}', or no longer"
