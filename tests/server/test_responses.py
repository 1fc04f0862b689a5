"""The Responses API."""

import base64
import io
import json

import openai
import pytest
from client_calls import picture
from openai.types.responses import Response
from openai_types import valid, valid_events
from PIL import Image
from server_stages import Parrot, parrot_engine
from serving import serving
from toy_stages import call_word

from omni_runtime.server.errors import ApiError
from omni_runtime.server.routes.responses.store import ResponseStore

TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
CALLING = f"think:hm one moment {call_word('weather', city='New York')}"
PICTURE = f"data:image/png;base64,{base64.b64encode(picture()).decode()}"


@pytest.fixture(scope="module")
def server():
    with parrot_engine() as omni, serving(omni, api_key=["one", "two"]) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


def post(server, given="a", **fields):
    return server.http.post("/v1/responses", json={"input": given, **fields})


def seen():
    """The last prompt's roles and words."""
    messages = Parrot.requests[-1].prompt.messages
    return [
        (each["role"], *(p.get("text", p["type"]) for p in each["content"])) for each in messages
    ]


def test_a_whole_response(server):
    fields = {"model": "gpt-5", "instructions": "Be brief.", "metadata": {"k": "v"}}
    fields |= {"tools": [TOOL | {"defer_loading": False}], "temperature": 0.5}
    response = valid(Response, post(server, CALLING, **fields))
    assert seen() == [("system", "Be brief."), ("user", CALLING)]
    assert Parrot.requests[-1].prompt.tools.functions()["weather"].keys() == TOOL.keys() - {"type"}
    reasoning, message, call = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("hm ", "one moment ")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "New York"})
    assert {each.status for each in (response, *response.output)} == {"completed"}
    assert (response.model, response.metadata, response.temperature) == ("omni", {"k": "v"}, 0.5)
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (6, 1)
    assert server.client.responses.retrieve(response.id).to_dict() == response.to_dict()


def test_the_events_come_in_openais_order(server):
    events = valid_events(post(server, CALLING, tools=[TOOL], stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", *["function_call_arguments.delta"] * 2),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    output = events[-1].response.output
    assert (events[0].response.status, events[0].response.output) == ("in_progress", [])
    assert [event.item for event in events if event.type.endswith("item.done")] == output
    texts = [""] * 3
    for event in events:
        if event.type.endswith(".delta"):
            assert event.item_id == output[event.output_index].id
            texts[event.output_index] += event.delta
    assert texts == ["hm ", "one moment ", output[2].arguments]


def test_the_clients_own_helper_follows_a_stream(server):
    with server.client.responses.stream(model="omni", input=CALLING, tools=[TOOL]) as stream:
        *_, text = [event.snapshot for event in stream if event.type.endswith("output_text.delta")]
        response = stream.get_final_response()
    assert text == response.output_text == "one moment "
    assert response.output[-1].parsed_arguments == {"city": "New York"}


def test_a_reply_that_is_cut_is_incomplete(server):
    text = f"a {call_word('weather')} cut-short"
    last = valid_events(post(server, text, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, valid(Response, post(server, text))):
        assert [item.status for item in response.output] == ["completed", "incomplete"]
        assert response.status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


def test_a_reply_without_words_still_has_a_message(server):
    response = valid(Response, post(server, "think:hm"))
    assert [item.type for item in response.output] == ["reasoning", "message"]


def test_a_failure_in_a_stream_ends_it_as_openais_do(server, tmp_path):
    body = {"input": f"a block:{tmp_path}/go break-step", "stream": True}
    with server.http.stream("POST", "/v1/responses", json=body) as response:
        (tmp_path / "go").touch()
        response.read()
    *_, error, failed = valid_events(response)
    assert (error.type, error.code, error.error["code"]) == (
        "error",
        "stage_failed",
        "stage_failed",
    )
    assert (failed.type, failed.response.output[0].status) == ("response.failed", "incomplete")
    assert response.headers["x-request-id"] in failed.response.error.message
    with pytest.raises(openai.NotFoundError):
        server.client.responses.retrieve(failed.response.id)


def test_three_ways_to_go_on_give_one_prompt(server):
    create = server.client.responses.create
    parts = [{"type": "input_image", "image_url": PICTURE, "detail": "low"}]
    question = {"role": "user", "content": [*parts, {"type": "input_text", "text": CALLING}]}
    first = create(model="omni", input=[question], instructions="Only for the first.")
    call_id = first.output[-1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for fields in [
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
        {"input": [result], "previous_response_id": first.id},
    ]:
        second = create(model="omni", **fields)
        assert seen() == [
            ("user", "image", CALLING),
            ("assistant", "one moment "),
            ("tool", "sunny"),
        ]
        prompt = Parrot.requests[-1].prompt
        _, called, answered = prompt.messages
        assert called["tool_calls"][0]["id"] == answered["tool_call_id"] == call_id
        assert (called["reasoning_content"], prompt.image_details()) == ("hm ", ["low"])
    create(model="omni", input="thanks", previous_response_id=second.id)
    assert seen()[2:] == [("tool", "sunny"), ("assistant", "sunny "), ("user", "thanks")]


def test_a_response_is_its_callers_until_it_is_deleted(server):
    def require_unknown(client, response):
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(model="omni", input="b", previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"
        for use in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(response.id)
        with pytest.raises(openai.NotFoundError, match="send the item itself"):
            client.responses.create(model="omni", input=[{"id": response.output[0].id}])

    own = server.client
    response = own.responses.create(model="omni", input="a")
    require_unknown(own.with_options(api_key="two"), response)
    own.responses.delete(response.id)
    require_unknown(own, response)
    require_unknown(own, own.responses.create(model="omni", input="a", store=False))


def test_the_store_keeps_the_conversations_in_use_within_its_bytes():
    def add(name, previous=None, size=30_000):
        store.conversation("me", previous)
        with store.draft("me", name, previous) as draft:
            draft.begin(b"x" * size)
            draft.finish({"output": []})

    store = ResponseStore(100_000)
    add("a")
    add("unused")
    add("b", "a")
    add("c", "b")
    add("too large", size=100_000)
    assert len(store.conversation("me", "c")) == 3
    for name in ("unused", "too large"):
        with pytest.raises(ApiError, match="no longer"):
            store.response("me", name)


def test_earlier_turns_count_towards_a_requests_size(server):
    with serving(server.omni, max_request_bytes=10_000) as small:
        first = post(small, "a" * 4000).json()["id"]
        assert post(small, "b" * 4000, previous_response_id=first).status_code == 413


def test_truncation_drops_the_oldest_turns_with_their_media(server):
    def turn(number):
        Image.new("RGB", (number, 1)).save(file := io.BytesIO(), "png")
        url = f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": str(number)}
        return [*message(type="input_image", image_url=url), call, result]

    def fitting(count, **fields):
        question = {"role": "user", "content": f"fit {count}"}
        return post(server, [*history, question], instructions="Stay.", **fields)

    history = [item for number in range(1, 10) for item in turn(number)]
    assert valid(Response, fitting(9, truncation="auto")).output_text == "fit 9 "
    assert [each[1] for each in seen()] == ["Stay.", "image", "", "8", "image", "", "9", "fit 9"]
    images = Parrot.requests[-1].prompt.media["image"]
    assert [image.shape[1] for image in images] == [8, 9]
    for refused in (fitting(9), fitting(1, truncation="auto")):
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (400, "context_length_exceeded")


def test_formats_and_hints(server):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}}
    hints = {
        "context_management": [{"type": "compaction"}],
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    hints |= {"include": ["reasoning.encrypted_content"], "text": text | {"verbosity": "low"}}
    response = post(server, max_output_tokens=9, **hints)
    assert valid(Response, response).text.format.schema_ == {"type": "integer"}
    sampling = Parrot.requests[-1].sampling
    assert (sampling.structured_outputs.json, sampling.max_tokens) == ('{"type": "integer"}', 9)
    ignored = "context_management, text.verbosity, reasoning.summary, reasoning.effort"
    assert response.headers["x-ignored-fields"] == ignored


def message(**part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": []}, "input", "at least one item"),
        ({"input": ["a"]}, "input[0]", "must be an object"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "not supported"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].arguments", "as a string"),
        ({"input": [{"role": "user"}]}, "input[0].content", "a list of parts"),
        ({"input": message(type="input_txt")}, "input[0].content[0].type", "'input_text'"),
        (
            {"input": message(type="input_file", file_id="f")},
            "input[0].content[0].file_id",
            "data URL",
        ),
        ({"input": message(type="input_image", image_url="/a.png")}, None, "reads no local files"),
        ({"tools": [{"type": "web_search"}]}, None, "only the type 'function'"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"text": {"format": {"type": "xml"}}}, "text.format", "unknown type"),
        ({"metadata": {"k": "v" * 2**18}}, "metadata", "262,144 bytes"),
    ],
)
def test_a_bad_request(server, fields, param, problem):
    for stream in (False, True):
        response = post(server, stream=stream, **fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert problem in error["message"]
