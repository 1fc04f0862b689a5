"""POST /v1/responses: the response, whole or as server-sent events."""

from collections.abc import Iterable
from contextlib import aclosing, closing
from functools import partial
from typing import Any

import pydantic_core

from ....request.sampling_params import with_defaults
from ...errors import ApiError
from ...service import Service
from ...transport.encoding import json_pieces, named_event, off_loop_if_large, to_json
from ...transport.exchange import Exchange
from .events import Event, ResponseBuilder
from .request import ResponseRequest
from .truncation import shortened_to_fit

_WRITE_BYTES = 2**16


async def responses(service: Service, exchange: Exchange) -> None:
    service.require_output("text")
    request = await service.read_request(exchange, ResponseRequest)
    store, sampling, is_streamed = service.responses, request.sampling(), request.stream
    earlier = await _earlier_items(service, exchange, request.previous_response_id)
    items = await _with_references_read(service, exchange, request.items)
    if not (earlier or items or request.instructions):
        raise ApiError("'input' must be a string, or a list with at least one item", "input")
    given = request.prompt(earlier, items, service.omni.can_think)
    prompt = await service.guarded_prompt(exchange, given)
    repeated = request.repeated(with_defaults(sampling[0], service.usual_sampling))
    builder = ResponseBuilder(f"resp_{exchange.id}", repeated, request.num_logprobs)
    exchange.error_events = lambda error: b"".join(_encoded(builder.fail(error)))
    unstored = (
        await off_loop_if_large(exchange.share.size, to_json, items) if request.store else b""
    )
    previous_id = request.previous_response_id
    with closing(builder), store.draft(exchange.caller, builder.id, previous_id) as draft:
        generate = partial(service.generate, exchange, sampling=sampling, kind="resp")
        may_shorten = request.truncation == "auto"
        run = aclosing(shortened_to_fit(generate, prompt)) if may_shorten else generate(prompt)
        async with run as deltas:
            del request, earlier, items, given, prompt  # They hold the media.
            async for delta in deltas:
                if unstored:  # Only now: a request that is refused must push out no other.
                    draft.begin(unstored)
                    unstored = b""
                events = list(builder.take(delta))
                if delta.finished:  # Before the client hears of it, and asks for the next.
                    draft.finish(builder.response())
                if is_streamed:
                    await _write(exchange, events)
        await (exchange.end() if is_streamed else exchange.reply(json_pieces(builder.response())))


async def _earlier_items(service: Service, exchange: Exchange, last_id: str | None) -> list[Any]:
    """They count as part of the request's size."""
    turns = service.responses.conversation(exchange.caller, last_id)
    await exchange.share.take(size := sum(turn.size - len(turn.response) for turn in turns))
    return await off_loop_if_large(size, lambda: [item for turn in turns for item in turn.items()])


async def _with_references_read(service: Service, exchange: Exchange, items: list[Any]) -> Any:
    read = []
    for index, item in enumerate(items):
        if isinstance(item, dict) and _is_reference(item):
            found = service.responses.item(exchange.caller, item.get("id"), f"input[{index}].id")
            await exchange.share.take(len(found))
            item = pydantic_core.from_json(found)
        read.append(item)
    return read


def _is_reference(item: dict[str, Any]) -> bool:
    is_bare = {key for key, value in item.items() if value is not None} == {"id"}
    return is_bare or item.get("type") == "item_reference"


def _encoded(events: Iterable[Event]) -> Iterable[bytes]:
    return (piece for each in events for piece in named_event(each["type"], each))


async def _write(exchange: Exchange, events: list[Event]) -> None:
    unsent = bytearray()
    for piece in _encoded(events):
        unsent += piece
        if len(unsent) >= _WRITE_BYTES:
            await exchange.write(bytes(unsent))
            unsent.clear()
    if unsent:
        await exchange.write(bytes(unsent))
