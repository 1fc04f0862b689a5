"""OpenAI's Agents SDK, which uses responses."""

import pytest
from agents import Agent, Runner, function_tool
from weather import CAPITAL, DEGREES, QUESTION, Capital, get_weather

pytestmark = pytest.mark.anyio


async def test_an_agent_calls_its_tool_in_a_stream():
    run = Runner.run_streamed(Agent("Assistant", tools=[function_tool(get_weather)]), QUESTION)
    names = [event.name async for event in run.stream_events() if hasattr(event, "name")]
    assert names[-3:] == ["tool_called", "tool_output", "message_output_created"]
    assert DEGREES in run.final_output


async def test_an_agent_has_an_output_type():
    run = await Runner.run(Agent("Assistant", output_type=Capital), CAPITAL)
    assert run.final_output.city == "Paris"
