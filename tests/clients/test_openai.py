"""OpenAI's own SDK."""

import base64
import json

import openai
import pytest
from weather import CAPITAL, DEGREES, FORECAST, FUNCTION, QUESTION, WORDS, Capital


@pytest.fixture
def client():
    with openai.OpenAI() as client:
        yield client


def user(text):
    return [{"role": "user", "content": text}]


def test_a_chat_parses_into_a_pydantic_model(client):
    parse = client.chat.completions.parse
    reply = parse(model="gpt-4o", messages=user(CAPITAL), response_format=Capital)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_a_tool_round_trip_in_a_chat(client):
    fields = {"model": "gpt-4o", "tools": [{"type": "function", "function": FUNCTION}]}
    with client.chat.completions.stream(messages=user(QUESTION), **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert "Paris" in json.loads(call.function.arguments)["city"]
    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    reply = client.chat.completions.create(messages=[*user(QUESTION), message, result], **fields)
    assert DEGREES in reply.choices[0].message.content


def test_a_response_parses_into_a_pydantic_model(client):
    response = client.responses.parse(model="gpt-5", input=CAPITAL, text_format=Capital)
    assert response.output_parsed.city == "Paris"


def test_a_tool_round_trip_in_responses(client):
    fields = {"model": "gpt-5", "tools": [{"type": "function", **FUNCTION}]}
    with client.responses.stream(input=QUESTION, **fields) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    assert "Paris" in json.loads(call.arguments)["city"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    second = client.responses.create(input=[result], previous_response_id=first.id, **fields)
    assert DEGREES in second.output_text


def test_a_spoken_reply(client):
    audio = {"voice": "alloy", "format": "wav"}
    reply = client.chat.completions.create(
        model="gpt-audio", messages=user(CAPITAL), modalities=["text", "audio"], audio=audio
    )
    file = "reply.wav", base64.b64decode(reply.choices[0].message.audio.data)
    assert "Paris" in client.audio.transcriptions.create(model="gpt-4o-transcribe", file=file).text


def test_speech_and_its_transcript(client):
    speech = client.audio.speech.create(model="tts-1", voice="alloy", input=WORDS)
    heard = client.audio.transcriptions.create(model="whisper-1", file=("a.mp3", speech.content))
    assert "good morning" in heard.text.lower()
