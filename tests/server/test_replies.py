"""Chat and completions: tools, formats, several replies, and all that OpenAI's types allow."""

import base64
import json

import openai
import pytest
from client_calls import SPOKEN, ask, clip, events, sent_by_hand, speak
from helpers import live_counts, wait_until
from openai.types import Completion, completion_create_params
from openai.types.audio import (
    SpeechCreateParams,
    TranslationCreateParams,
    transcription_create_params,
)
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from openai_types import valid
from server_stages import Parrot, parrot_engine, sung, user
from serving import serving
from toy_stages import call_word

from omni_runtime.server.routes.chat_request import ChatRequest
from omni_runtime.server.routes.completions import CompletionRequest
from omni_runtime.server.routes.responses.request import ResponseRequest
from omni_runtime.server.routes.speech import SpeechRequest
from omni_runtime.server.routes.transcriptions import TranscriptionRequest

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
CALLING = f"think:hm one moment {call_word('weather', city='New York')} {call_word('time')}"
SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "string"}}}


@pytest.fixture(scope="module")
def server():
    with parrot_engine(max_requests=6) as omni, serving(omni) as server:
        yield server


def chat(server, text="a", **fields):
    return server.http.post("/v1/chat/completions", json={"messages": user(text), **fields})


def streamed_whole(server, text, **fields):
    fields |= {"model": "gpt-4o", "messages": user(text), "stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(**fields) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ChatRequest, chat_params.CompletionCreateParamsStreaming),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
        (ResponseRequest, response_create_params.ResponseCreateParamsStreaming),
        (SpeechRequest, SpeechCreateParams),
        (TranscriptionRequest, transcription_create_params.TranscriptionCreateParamsStreaming),
        (TranscriptionRequest, TranslationCreateParams),
    ],
)
def test_each_of_openais_fields_has_one_fate(ours, theirs):
    fates = (ours.model_fields, ours.ignored, ours.hints, ours.lacking)
    counts = {key: sum(key in fate for fate in fates) for key in theirs.__annotations__}
    assert counts == dict.fromkeys(theirs.__annotations__, 1)


def test_calls_and_reasoning_whole_and_streamed(server):
    whole = valid(ChatCompletion, chat(server, CALLING, tools=TOOLS, model="gpt-4o", **SPOKEN))
    for reply in (whole, streamed_whole(server, CALLING, **SPOKEN)):
        (choice,) = reply.choices
        message = choice.message
        assert (message.content, message.reasoning_content) == ("one moment ", "hm ")
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert calls == [("weather", {"city": "New York"}), ("time", {})]
        assert len({call.id for call in message.tool_calls}) == 2
        assert base64.b64decode(message.audio.data) == sung("one moment").tobytes()
        assert (choice.finish_reason, reply.model) == ("tool_calls", "omni")
        assert reply.usage.completion_tokens_details.reasoning_tokens == 1


def test_a_chunk_has_one_thing_and_a_call_is_named_once(server):
    chunks = valid(ChatCompletionChunk, chat(server, CALLING, tools=TOOLS, stream=True))
    _, *deltas, _ = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert {len(delta) for delta in deltas} == {1}
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert [(piece["index"], "id" in piece, "name" in piece["function"]) for piece in pieces] == [
        (index, is_first, is_first) for index in (0, 1) for is_first in (True, False, False)
    ]


def test_a_call_alone_has_no_content_and_a_cut_one_says_length(server):
    assert ask(server, call_word("time")).choices[0].message.content is None
    assert ask(server, f"{call_word('time')} cut-short").choices[0].finish_reason == "length"


def test_tools_and_a_history_of_calls_reach_the_stage(server):
    message = ask(server, CALLING, **SPOKEN).choices[0].message
    call = message.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    server.client.chat.completions.create(
        model="omni",
        messages=[refusal, *user("a"), message, result],
        tools=TOOLS,
        tool_choice=TOOLS[1],
        parallel_tool_calls=False,
    )
    prompt = Parrot.requests[-1].prompt
    refused, _, called, answered = prompt.messages
    assert refused["content"] == [{"type": "text", "text": "No."}]
    assert called["tool_calls"][0] == {"id": call.id, **call.function.to_dict()}
    assert (called["reasoning_content"], answered["tool_call_id"]) == ("hm ", call.id)
    assert [*prompt.tools.definitions] == ["weather", "time"]
    assert (prompt.tools.allowed, prompt.tools.required) == (["time"], True)


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"json": json.dumps(SCHEMA)},
        ),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choice": ["a", "b"]}),
    ],
)
def test_a_format_reaches_the_stage(server, fields, form):
    for route, body in [
        ("chat/completions", {"messages": user("a")}),
        ("completions", {"prompt": "a"}),
    ]:
        assert server.http.post(f"/v1/{route}", json=body | fields).status_code == 200
        taken = Parrot.requests[-1].sampling.structured_outputs
        assert (taken and taken.given()) == form


def test_values_that_only_openai_takes(server):
    for stop, taken in [("", []), (["", "x"], ["x"])]:
        ask(server, top_p=0, temperature=1, stop=stop)
        sampling = Parrot.requests[-1].sampling
        assert (sampling.temperature, sampling.stop) == (0, taken)


@pytest.mark.parametrize(
    ("can_think", "fields", "thinking", "ignored"),
    [
        (False, {"reasoning_effort": "none", "verbosity": "medium"}, None, None),
        (
            False,
            {"reasoning_effort": "high", "verbosity": "low"},
            None,
            "verbosity, reasoning_effort",
        ),
        (False, {"chat_template_kwargs": {"enable_thinking": False}}, None, None),
        (False, {"enable_thinking": True}, None, "enable_thinking"),
        (True, {}, None, None),
        (True, {"reasoning_effort": "minimal"}, False, None),
        (True, {"reasoning_effort": "low"}, True, None),
        (True, {"reasoning_effort": "low", "enable_thinking": False}, False, "reasoning_effort"),
    ],
)
def test_a_hint_is_honoured_or_named_in_a_header(
    server, monkeypatch, can_think, fields, thinking, ignored
):
    monkeypatch.setattr(server.omni, "can_think", can_think)
    for stream in (False, True):
        assert chat(server, stream=stream, **fields).headers.get("x-ignored-fields") == ignored
        assert Parrot.requests[-1].prompt.processor_kwargs.get("enable_thinking") == thinking


def test_hints_for_speech_and_transcripts(server):
    assert (
        speak(server, instructions="Shout.").response.headers["x-ignored-fields"] == "instructions"
    )
    create = server.client.audio.transcriptions.with_raw_response.create
    vad = {"type": "server_vad", "threshold": 0.4}
    for fields, language, hint, ignored in [
        (
            {"languages": ["de"], "keywords": ["Zoë", "Ann"], "prompt": "Hi."},
            "de",
            "Hi. Zoë, Ann",
            None,
        ),
        ({"languages": ["de", "en"], "chunking_strategy": "auto"}, "auto", None, "languages"),
        ({"include": ["logprobs"]}, None, None, "include"),
        ({"chunking_strategy": vad}, None, None, "chunking_strategy"),
    ]:
        headers = create(model="whisper-1", file=clip(9), **fields).headers
        prompt = Parrot.requests[-1].prompt
        assert (prompt.language, prompt.hint) == (language, hint)
        assert headers.get("x-ignored-fields") == ignored


def test_several_replies_whole_and_streamed(server):
    whole = valid(ChatCompletion, chat(server, "one three", n=3, **SPOKEN))
    for reply in (whole, streamed_whole(server, "one three", n=3, **SPOKEN)):
        assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
            (index, "one three ", "stop") for index in range(3)
        ]
        sounds = {c.message.audio.id: base64.b64decode(c.message.audio.data) for c in reply.choices}
        assert list(sounds.values()) == [sung("one three").tobytes()] * 3
        assert reply.usage.completion_tokens == 6
        assert reply.usage.prompt_tokens == ask(server, "one three").usage.prompt_tokens


@pytest.mark.parametrize("usual", [{}, {"seed": 42, "temperature": 0}])
def test_each_reply_has_a_seed_of_its_own(usual):
    def drawn(**fields):
        ask(server, "a", n=3, **fields)
        return {(each.sampling.seed, each.sampling.temperature) for each in Parrot.requests[-3:]}

    with parrot_engine(stage_0_default_sampling_params=usual) as omni, serving(omni) as server:
        assert [temperature for _, temperature in drawn()] == [1] * 3
        assert len(drawn(seed=-1) | drawn(seed=-1)) == 6
        seeded = drawn(seed=7, temperature=0.5)
        assert (len(seeded), (7, 0.5) in seeded) == (3, True)
        assert drawn(seed=7, temperature=0.5) == seeded


def test_each_reply_takes_a_place_and_all_end_with_their_client(server):
    def live():
        return live_counts(server.http.get("/status").json())[0]

    assert "may have 6 replies" in chat(server, n=7).json()["error"]["message"]
    with sent_by_hand(server, "/v1/chat/completions", {"messages": user("forever"), "n": 4}):
        wait_until(lambda: live() == 4)
        assert chat(server, n=3).status_code == 429
        wait_until(lambda: len(server.server.service.in_flight) == 1)
        assert chat(server, n=2).status_code == 200
    wait_until(lambda: live() == 0 and not server.server.service.in_flight)
    assert chat(server, n=6).status_code == 200


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired completions.
def test_one_prompt_that_is_refused_ends_the_others(server):
    with pytest.raises(openai.BadRequestError, match="the parrot refuses"):
        server.client.completions.create(
            model="omni", prompt=["forever", "refuse"], n=2, max_tokens=10**6
        )
    wait_until(lambda: live_counts(server.http.get("/status").json())[0] == 0)


def test_completions_whole_and_streamed(server):
    body = {"prompt": ["a b", "c cut-short"], "n": 2, "echo": True, "model": "davinci-002"}
    expected = [("a ba b ", "stop")] * 2 + [("c cut-shortc ", "length")] * 2
    whole = valid(Completion, server.http.post("/v1/completions", json=body))
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == expected
    request = Parrot.requests[-1]
    assert (request.prompt.bare, request.sampling.max_tokens) == (False, 16)

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, totals, end = events(server.http.post("/v1/completions", json=body).text)
    for index, (text, finish_reason) in enumerate(expected):
        *earlier, last = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        pieces = [chunk["choices"][0] for chunk in earlier]
        assert {piece["finish_reason"] for piece in pieces} == {None}
        (closing,) = Completion.model_validate(last, strict=True).choices
        assert "".join(piece["text"] for piece in pieces) + closing.text == text
        assert closing.finish_reason == finish_reason
    assert (Completion.model_validate(totals).usage, end) == (whole.usage, "[DONE]")


@pytest.mark.parametrize(
    ("route", "fields", "problem"),
    [
        ("chat/completions", {"n": 0}, "n: input should be greater"),
        ("chat/completions", {"n": 129}, "128"),
        ("chat/completions", {"response_format": {"type": "json"}}, "unknown type 'json'"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "needs a 'schema'"),
        (
            "chat/completions",
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "not both",
        ),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "only the type 'function'"),
        ("chat/completions", {"tool_choice": "required"}, "no 'tools'"),
        ("chat/completions", {"web_search_options": {}}, "not supported"),
        ("completions", {"prompt": []}, "at least 1"),
        ("completions", {"prompt": [{}, None]}, "prompt"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "128 replies in all"),
        ("completions", {"suffix": "z"}, "not supported"),
        ("completions", {"best_of": 2}, "ask for 'n'"),
        ("completions", {"echo": True, "logprobs": 0}, "without 'logprobs'"),
        ("completions", {"echo": True, "prompt": [1]}, "only with text"),
    ],
)
def test_a_bad_request(server, route, fields, problem):
    body = {"prompt": "a"} if route == "completions" else {"messages": user("a")}
    response = server.http.post(f"/v1/{route}", json=body | fields)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
