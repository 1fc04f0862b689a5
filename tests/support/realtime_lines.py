"""A client of /v1/realtime that holds every event to OpenAI's types, and a toy to talk to."""

import base64
import json
from contextlib import contextmanager
from functools import cache
from typing import ClassVar

import numpy as np
import soundfile
import soxr
from helpers import TOY
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from toy_ears import DeafWriter
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from omni_runtime import AsyncOmni
from omni_runtime.samples import sample_audio

_EVENT = TypeAdapter(RealtimeServerEvent)


class Partner(DeafWriter):
    """Repeats the last message, or answers a caller with what follows "say" in the instructions.

    At the word "hold" its reply stands still until it is dropped.
    """

    requests: ClassVar = []
    """Those for a reply. A call also has its prompts read ahead, for one token."""

    def prepare(self, request):
        if request.sampling.max_tokens == 1:
            return ["read"]
        self.requests.append(request)
        turns = said(request)
        is_scripted = turns[0][0] == "system" and turns[-1][0] == "user"
        script = turns[0][1].partition("say ")[2] if is_scripted else ""
        if (text := script or turns[-1][1]).startswith("raise "):
            raise RuntimeError(text)
        return text.split() or ["ok"]

    def step(self):
        chunks = super().step()
        for request_id, words in list(self.live.items()):
            if words[0] == "hold":
                del self.live[request_id]
        return chunks


def said(request):
    """Each message's role and words."""
    return [
        (message["role"], " ".join(part.get("text", "<>") for part in message["content"]))
        for message in request.prompt.messages
    ]


def partner_engine(**options):
    keys = {"stage_0_class": "realtime_lines:Partner", "stage_2_class": "server_stages:Singer"}
    keys |= {"turn_model": "absent.onnx"}
    return AsyncOmni(deploy_config=TOY, executor="inline", **keys | options)


@cache
def speech(rate=24000):
    """A spoken sentence, as 16-bit samples."""
    samples, own_rate = soundfile.read(sample_audio(0), dtype="int16")
    return soxr.resample(samples, own_rate, rate)


def silence(seconds, rate=24000):
    return np.zeros(round(seconds * rate), np.int16)


def encoded(data):
    return base64.b64encode(data).decode()


def message(*parts, role="user", **keys):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": part} if isinstance(part, str) else part for part in parts]
    return {"type": "message", "role": role, "content": content, **keys}


def kinds(events):
    """Their types, with each run of deltas as one "deltas"."""
    names = ["deltas" if event["type"].endswith(".delta") else event["type"] for event in events]
    return [name for n, name in enumerate(names) if name != "deltas" or names[n - 1] != name]


def of_type(events, kind):
    return [event for event in events if event["type"].endswith(kind)]


def sound_in(events):
    return b"".join(base64.b64decode(e["delta"]) for e in of_type(events, "output_audio.delta"))


def words_in(events):
    deltas = of_type(events, "transcript.delta") or of_type(events, "output_text.delta")
    return "".join(event["delta"] for event in deltas)


def socket_to(server, path="/v1/realtime", key=None, headers=None, **options):
    headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
    url = server.url.replace("http", "ws", 1) + path
    return connect(url, additional_headers=headers, proxy=None, **options)


@contextmanager
def calling(server, session=None, **options):
    with socket_to(server, **options) as socket:
        line = Line(socket)
        line.session = line.expect("session.created")["session"]
        if session:
            line.update(**session)
        yield line


class Line:
    def __init__(self, socket):
        self.socket, self.session, self._event_ids = socket, None, set()

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def next(self):
        text = self.socket.recv(60)
        assert isinstance(text, str)
        _EVENT.validate_json(text, strict=True)
        event = json.loads(text)
        assert event["event_id"] not in self._event_ids
        self._event_ids.add(event["event_id"])
        return event

    def expect(self, kind):
        event = self.next()
        assert event["type"] == kind, event
        return event

    def until(self, kind="response.done"):
        events = [self.next()]
        while not events[-1]["type"].endswith(kind):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events

    def rest(self):
        """The events up to the server's close, and its code."""
        events = []
        try:
            while True:
                events.append(self.next())
        except ConnectionClosed as closed:
            return events, closed.rcvd and closed.rcvd.code

    def update(self, **changes):
        self.send("session.update", session={"type": self.session["type"], **changes})
        self.session = self.expect("session.updated")["session"]
        return self.session

    def refusal(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")[-1]["error"]
        assert (error["type"], error["event_id"]) == ("invalid_request_error", "mine"), error
        return error

    def append(self, *sounds, piece_bytes=4800):
        data = b"".join(map(bytes, sounds))
        for at in range(0, len(data), piece_bytes):
            self.send("input_audio_buffer.append", audio=encoded(data[at : at + piece_bytes]))

    def add(self, item, **fields):
        self.send("conversation.item.create", item=item, **fields)
        added, done = self.expect("conversation.item.added"), self.expect("conversation.item.done")
        assert added["item"] == done["item"]
        return added

    def ask(self, text, until="response.done", **options):
        self.add(message(text))
        self.send("response.create", response=options)
        return self.until(until)

    def retrieve(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.until("conversation.item.retrieved")[-1]["item"]
