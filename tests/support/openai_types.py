"""The `openai` package's types, as the judge of what the server sends. Its client checks none."""

import json

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def valid(kind, response):
    """The body of an HTTP response, or each of its events."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return kind.model_validate_json(response.text, strict=True)
    *lines, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert last == "[DONE]"
    return [kind.model_validate_json(line, strict=True) for line in lines]


def valid_events(response):
    """Those of a stream from /v1/responses, which are named and numbered."""
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(_EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert name == f"event: {json.loads(data.removeprefix('data: '))['type']}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events
