"""Calls and reasoning, from a prompt's keys to the caller's outputs."""

import json

import numpy as np
import pytest
from helpers import TOY, chat
from toy_stages import call_word, expected_audio

from omni_runtime import EngineGenerateError, InputError, Omni, ToolCall
from omni_runtime.coordinator.delivered import Delivered
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.stage import Chunk
from omni_runtime.wire import envelope

FLAT = {"type": "function", "name": "f", "parameters": {"type": "object", "maximum": 2**70}}
NESTED = {"type": "function", "function": {"name": "g", "description": "d", "strict": None}}


@pytest.fixture(scope="module")
def omni():
    with Omni(deploy_config=TOY, executor="inline") as omni:
        yield omni


def test_calls_and_reasoning_are_neither_in_the_text_nor_spoken(omni):
    prompt = f"think:hm one moment {call_word('f', city='New York')} {call_word('g')}"
    text, speech, again, _ = omni.generate([prompt, prompt])
    assert (text.reasoning, text.text) == ("hm ", "one moment ")
    calls = [(call.index, call.name, json.loads(call.arguments)) for call in text.tool_calls]
    assert calls == [(0, "f", {"city": "New York"}), (1, "g", {})]
    assert len({call.id for call in text.tool_calls + again.tool_calls}) == 4
    assert [item.outputs[0].finish_reason for item in (text, speech)] == ["tool_calls", "stop"]
    np.testing.assert_array_equal(speech.audio, expected_audio("one moment"))


def test_each_streamed_piece_names_its_call(omni):
    pieces = [piece for delta in omni.stream(call_word("f", a=1)) for piece in delta.tool_calls]
    assert [piece.arguments for piece in pieces] == ["", '{"a', '":1}']
    assert {(piece.index, piece.id, piece.name) for piece in pieces} == {(0, pieces[0].id, "f")}


def test_a_replay_adds_only_the_rest_of_a_call_under_the_same_id():
    def chunk(arguments, name="f", **fields):
        return Chunk("r", tool_calls=[ToolCall(0, "", name, arguments)], **fields)

    delivered = Delivered()
    (first,) = delivered.new_part(chunk('{"a', reasoning="hm")).tool_calls
    delivered.rewind()
    assert delivered.new_part(chunk("{", reasoning="h")) == Chunk("r")
    rest = delivered.new_part(chunk('"a":1}', reasoning="m", finish_reason="stop"))
    assert (rest.tool_calls, rest.reasoning) == ([ToolCall(0, first.id, "f", '":1}')], "")
    for other in (chunk('{"b'), chunk("{", "g"), chunk("{", finish_reason="stop")):
        delivered.rewind()
        with pytest.raises(EngineGenerateError, match="another text"):
            delivered.new_part(other)


@pytest.mark.parametrize(
    ("choice", "allowed", "required", "parallel"),
    [
        (None, "fg", False, True),
        ("none", "", False, True),
        ("required", "fg", True, True),
        (FLAT, "f", True, False),
        (NESTED, "g", True, False),
        ({"type": "allowed_tools", "mode": "required", "tools": [FLAT]}, "f", True, True),
        ({"type": "allowed_tools", "allowed_tools": {"tools": [NESTED]}}, "g", False, True),
    ],
)
def test_both_forms_of_tools_and_choices_reach_a_stage(choice, allowed, required, parallel):
    prompt = parse_prompt(chat("x", tools=[FLAT, NESTED], tool_choice=choice)).prompt
    tools = envelope.decode(*envelope.encode([prompt], 1))[0].tools
    assert (tools.allowed, tools.required, tools.parallel) == ([*allowed], required, parallel)
    assert [*tools.functions().values()] == [
        {"name": "f", "parameters": FLAT["parameters"]},
        {"name": "g", "description": "d"},
    ]


def test_a_history_keeps_its_calls_results_and_reasoning():
    nested = {"id": "b", "type": "function", "function": {"name": "g", "arguments": {"x": "é"}}}
    given = [
        {"role": "user", "content": "q", "name": "ann"},
        {"role": "assistant", "tool_calls": [ToolCall(0, "a", "f", "{}"), nested]},
        {"role": "tool", "tool_call_id": "a", "content": "7"},
        {"role": "assistant", "content": None, "refusal": "no", "reasoning_content": "hm"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "never"}]},
    ]
    messages = parse_prompt({"messages": given}).prompt.messages
    assert [each.pop("content")[0]["text"] for each in messages] == ["q", "", "7", "no", "never"]
    calls = [("a", "f", "{}"), ("b", "g", '{"x": "é"}')]
    assert [tuple(call.values()) for call in messages[1].pop("tool_calls")] == calls
    assert messages[2:4] == [
        {"role": "tool", "tool_call_id": "a"},
        {"role": "assistant", "reasoning_content": "hm"},
    ]


@pytest.mark.parametrize("nothing", [None, "", []])
def test_a_function_may_return_nothing(nothing):
    (result,) = parse_prompt({"messages": [{"role": "tool", "content": nothing}]}).prompt.messages
    assert result["content"] == [{"type": "text", "text": ""}]


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        (chat("x", tools=FLAT), "'tools' must be a list"),
        (chat("x", tools=[FLAT, FLAT]), "tool 1: an earlier tool is named 'f' too"),
        (chat("x", tools=[{"type": "web_search"}]), "only the type 'function'"),
        (chat("x", tools=[{"name": ""}]), "'name' must be a string"),
        (chat("x", tools=[{"name": "f", "parameters": "{}"}]), "'parameters' must be a JSON"),
        (chat("x", tools=[{"name": "f", "description": "\ud800"}]), "cannot be written as JSON"),
        (chat("x", tools=[{"name": "f", "description": "a" * 10**6}]), "'tools' is too large"),
        (chat("x", tools=[FLAT], tool_choice=NESTED), "no tool is named 'g'"),
        (chat("x", tools=[FLAT], tool_choice="any"), "must be 'auto', 'none'"),
        (chat("x", tool_choice="required"), "there are no 'tools'"),
        (chat("x", parallel_tool_calls="no"), "must be true or false"),
        ({"prompt": "x", "tools": [FLAT]}, "only with 'messages'"),
        ({"messages": [{"role": "user", "content": "x", "tool_calls": [FLAT]}]}, "assistant's"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "message 0: call 0: 'name'"),
    ],
)
def test_bad_tools_and_calls_are_refused_by_name(prompt, problem):
    with pytest.raises(InputError, match=problem):
        parse_prompt(prompt)
