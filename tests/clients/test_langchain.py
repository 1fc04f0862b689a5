"""LangChain, through chat completions and through responses."""

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from weather import CAPITAL, DEGREES, QUESTION, Capital, get_weather


@pytest.fixture(params=[{}, {"use_responses_api": True}], ids=["chat", "responses"])
def model(request):
    return ChatOpenAI(model="gpt-4o", **request.param)


def test_bind_tools(model):
    first, *chunks = model.bind_tools([get_weather]).stream(QUESTION)
    (call,) = sum(chunks, first).tool_calls
    assert (call["name"], "Paris" in call["args"]["city"]) == ("get_weather", True)


def test_with_structured_output(model):
    assert model.with_structured_output(Capital).invoke(CAPITAL).city == "Paris"


def test_an_agent(model):
    state = create_agent(model, [get_weather]).invoke({"messages": [("user", QUESTION)]})
    assert [message.type for message in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert DEGREES in state["messages"][-1].text
