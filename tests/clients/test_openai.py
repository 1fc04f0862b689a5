"""OpenAI's own SDK."""

import openai
import pytest


@pytest.fixture
def client():
    with openai.OpenAI() as client:
        yield client


def test_speech_and_its_transcript(client):
    speech = client.audio.speech.create(model="tts-1", voice="alloy", input="Good morning to you.")
    heard = client.audio.transcriptions.create(model="whisper-1", file=("a.mp3", speech.content))
    assert "good morning" in heard.text.lower()
