"""LiteLLM's library."""

import json

import litellm
from weather import CAPITAL, DEGREES, FORECAST, FUNCTION, QUESTION, WORDS, Capital


def test_a_tool_round_trip():
    fields = {"model": "gpt-4o", "tools": [{"type": "function", "function": FUNCTION}]}
    messages = [{"role": "user", "content": QUESTION}]
    chunks = list(litellm.completion(messages=messages, stream=True, **fields))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    (call,) = message.tool_calls
    assert "Paris" in json.loads(call.function.arguments)["city"]
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    assert DEGREES in litellm.completion(messages=messages, **fields).choices[0].message.content


def test_a_pydantic_model_as_the_format():
    messages = [{"role": "user", "content": CAPITAL}]
    reply = litellm.completion(model="gpt-4o", messages=messages, response_format=Capital)
    assert Capital.model_validate_json(reply.choices[0].message.content).city == "Paris"


def test_speech_and_its_transcript():
    speech = litellm.speech(model="openai/tts-1", voice="alloy", input=WORDS)
    heard = litellm.transcription(model="whisper-1", file=("a.mp3", speech.content))
    assert "good morning" in heard.text.lower()
