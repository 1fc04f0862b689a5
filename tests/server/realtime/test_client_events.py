"""What stock clients send in a call is taken. `make check-clients ARGS=--record` records it."""

import json
from pathlib import Path

import pytest
from realtime_lines import calling, encoded, of_type, silence
from serving import serving
from toy_stages import call_word

RECORDINGS = Path(__file__).parents[1] / "client_requests/calls"
ANSWERS = {
    "session.update": "session.updated",
    "input_audio_buffer.commit": "input_audio_buffer.committed",
    "input_audio_buffer.clear": "input_audio_buffer.cleared",
    "conversation.item.create": "conversation.item.done",
    "conversation.item.retrieve": "conversation.item.retrieved",
    "conversation.item.truncate": "conversation.item.truncated",
    "response.create": "response.done",
}


@pytest.fixture(scope="module")
def server(omni):
    with serving(omni) as server:
        yield server


def recording(name):
    """The path that the client opened, and its events."""
    lines = [json.loads(line) for line in (RECORDINGS / f"{name}.jsonl").read_text().splitlines()]
    return lines[0]["path"], [line["event"] for line in lines]


def replay(line, events):
    answers = []
    for event in events:
        if (kind := event.pop("type")) == "input_audio_buffer.append":
            line.send(kind, **event | {"audio": encoded(silence(0.2))})
        elif kind == "response.cancel":  # Clients expect this answer when they come too late.
            event.pop("event_id", None)
            assert line.refusal(kind, **event)["code"] == "response_cancel_not_active"
        else:
            line.send(kind, **event)
            answers += line.until(ANSWERS[kind])
    return answers


def with_ids_of(reply, event):
    """In place of those that the server gave when it was recorded."""
    message, call = reply["output"]
    for key in ("item_id", "previous_item_id"):
        if event.get(key) not in (None, "root"):
            event[key] = message["id"]
    if "call_id" in event.get("item", ()):
        event["item"]["call_id"] = call["call_id"]
    return event


@pytest.mark.parametrize("client", ["openai", "openai_agents", "livekit", "pipecat"])
def test_a_clients_call(server, client):
    path, events = recording(client)
    with calling(server, path=path) as line:
        updates = [event for event in events if event["type"] == "session.update"]
        later = [event for event in events if event not in updates]
        replay(line, updates)
        tools = [{"type": "function", "name": "f"}]
        reply = line.ask(f"One moment. {call_word('f')}", tools=tools)[-1]["response"]
        answers = replay(line, [with_ids_of(reply, event) for event in later])
        assert [tool["name"] for tool in line.update()["tools"]] == ["get_weather"]
    statuses = {done["response"]["status"] for done in of_type(answers, "response.done")}
    assert statuses == {"completed"} and of_type(answers, "conversation.item.truncated")


@pytest.mark.parametrize(
    ("client", "detection"),
    [
        ("openai_agents_captions", "semantic_vad"),
        ("livekit_captions_gpt-4o-transcribe", "server_vad"),
        ("livekit_captions_gpt-live-transcribe", None),
        ("pipecat_captions", None),
    ],
)
def test_a_clients_transcription_session(server, client, detection):
    path, events = recording(client)
    with calling(server, path=path) as line:
        session = of_type(replay(line, events), "session.updated")[-1]["session"]
    rules = session["audio"]["input"]["turn_detection"]
    assert (session["type"], rules and rules["type"]) == ("transcription", detection)
