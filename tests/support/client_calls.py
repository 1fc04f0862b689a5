"""What a client sends to a server, and how it reads the answer."""

import io
import json
import socket

import httpx2 as httpx
import numpy as np
import soundfile
from PIL import Image
from server_stages import user

WORDS = "one three sixteen to four seventy"
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


def ask(server, text=WORDS, **fields):
    return server.client.chat.completions.create(model="omni", messages=user(text), **fields)


def speak(server, text=WORDS, voice="alloy", **fields):
    return server.client.audio.speech.create(model="omni", input=text, voice=voice, **fields)


def events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def clip(num_samples):
    file = io.BytesIO()
    soundfile.write(file, np.full(num_samples, 0.1), 16000, format="wav")
    return file.getvalue()


def picture():
    file = io.BytesIO()
    Image.new("RGB", (5, 3), "red").save(file, "png")
    return file.getvalue()


def sent_by_hand(server, route, body):
    """A connection that can be closed before the answer has begun."""
    content, url = json.dumps(body).encode(), httpx.URL(server.url)
    sock = socket.create_connection((url.host, url.port))
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    sock.sendall(head.encode() + content)
    return sock
