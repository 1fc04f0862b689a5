"""LiveKit's plugins for OpenAI, without a room."""

import json
from functools import partial

import pytest
from livekit.agents import llm
from livekit.plugins import openai
from weather import DEGREES, FORECAST, QUESTION, WORDS

pytestmark = pytest.mark.anyio


@llm.function_tool
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return FORECAST


@pytest.mark.parametrize(
    "kind",
    [openai.LLM, partial(openai.responses.LLM, use_websocket=False)],
    ids=["chat", "responses"],
)
async def test_the_llm_calls_a_function_and_goes_on(kind):
    context = llm.ChatContext()
    context.add_message(role="user", content=QUESTION)
    async with kind() as model:
        (call,) = (await model.chat(chat_ctx=context, tools=[get_weather]).collect()).tool_calls
        assert "Paris" in json.loads(call.arguments)["city"]
        result = await llm.execute_function_call(call, llm.ToolContext([get_weather]))
        context.insert([result.fnc_call, result.fnc_call_out])
        reply = await model.chat(chat_ctx=context, tools=[get_weather]).collect()
    assert DEGREES in reply.text


@pytest.mark.parametrize(
    ("speaker", "listener"), [({}, {}), ({"model": "tts-1"}, {"model": "whisper-1"})]
)
async def test_tts_and_stt(speaker, listener):
    """With the older models, it asks for other formats."""
    async with openai.TTS(**speaker) as tts, openai.STT(**listener) as stt:
        sound = await tts.synthesize(WORDS).collect()
        (heard,) = (await stt.recognize(sound)).alternatives
    assert "good morning" in heard.text.lower()
    assert heard.language == "en"
