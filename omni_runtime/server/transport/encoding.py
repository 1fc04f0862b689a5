"""JSON, base64 and server-sent events, made without holding up the event loop."""

import asyncio
import binascii
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pydantic_core

JSON = "application/json"
EVENT_STREAM = "text/event-stream; charset=utf-8"
END_OF_EVENTS = b"data: [DONE]\n\n"

_INLINE_BYTES = 2**18  # Below this, the hop to a thread costs more than the work.
_SLICE_BYTES = 3 * 2**17
_Result = TypeVar("_Result")


def to_json(value: Any, fallback: Callable[[Any], Any] | None = None) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=fallback)


class LongJson:
    """A value that is too long to hold at once, as the pieces of its JSON."""

    def __init__(self, *runs: Iterable[bytes]) -> None:
        self.runs = runs


def json_pieces(value: Any) -> Iterator[bytes]:
    """The JSON of a value that may have `LongJson` in it."""
    mark, long_values = uuid.uuid4().hex, []

    def set_aside(long: LongJson) -> str:
        long_values.append(long)
        return mark

    *heads, tail = to_json(value, set_aside).split(to_json(mark))
    for head, long in zip(heads, long_values, strict=True):
        yield head
        for run in long.runs:
            yield from run
    yield tail


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def named_event(name: str, value: Any) -> Iterator[bytes]:
    yield b"event: %b\ndata: " % name.encode()
    yield from json_pieces(value)
    yield b"\n\n"


def to_base64(data: bytes) -> str:
    """In slices, as each holds the interpreter's lock."""
    view, starts = memoryview(data), range(0, len(data), _SLICE_BYTES)
    slices = (binascii.b2a_base64(view[at : at + _SLICE_BYTES], newline=False) for at in starts)
    return b"".join(slices).decode()


async def off_loop_if_large(size: int, work: Callable[..., _Result], *args: Any) -> _Result:
    return work(*args) if size < _INLINE_BYTES else await asyncio.to_thread(work, *args)
