"""What stock clients send is answered in OpenAI's types. `make check-clients` can record it."""

import json
from pathlib import Path

import pytest
from client_calls import clip, events
from open_webui_requests import REQUESTS as OPEN_WEBUI
from openai.types.audio import Transcription, TranscriptionVerbose
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from openai_types import valid, valid_events
from serving import serving
from tiny_models import write_vlm
from toy_ears import EARS

from omni_runtime import AsyncOmni

RECORDINGS = Path(__file__).with_name("client_requests")
RECORDED = ["langchain", "litellm", "livekit", "openai", "openai_agents", "pipecat"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_voice):
    # A token is a byte here, so the descriptions of tools are long.
    tiny_vlm = write_vlm(tmp_path_factory.mktemp("vlm"), max_position_embeddings=4096)
    options = {"executor": "inline", "voice": tiny_voice, "stage_0_devices": "cpu"}
    options["stage_0_default_sampling_params"] = {"max_tokens": 4}
    with AsyncOmni(tiny_vlm, **options, **EARS) as omni, serving(omni) as server:
        yield server


def replay_form(server, path, fields):
    parts = [
        (name, (value, clip(900)) if name == "file" else (None, value)) for name, value in fields
    ]
    is_verbose = ["response_format", "verbose_json"] in fields
    valid(
        TranscriptionVerbose if is_verbose else Transcription, server.http.post(path, files=parts)
    )


def replay_json(server, path, body):
    """Gives the id of a response, from which the client may go on."""
    answer, is_streamed = server.http.post(path, json=body), body.get("stream")
    assert answer.status_code == 200, answer.text
    if path == "/v1/responses":
        response = valid_events(answer)[-1].response if is_streamed else valid(Response, answer)
        assert response.status in ("completed", "incomplete")
        return response.id
    if path == "/v1/chat/completions":
        valid(ChatCompletionChunk if is_streamed else ChatCompletion, answer)
    elif body.get("stream_format") == "sse":
        assert events(answer.text)[-1]["type"] == "speech.audio.done"
    else:
        assert answer.headers["content-type"].startswith("audio/") and answer.content
    return None


def requests_of(client):
    if client == "open_webui":
        return OPEN_WEBUI
    return [json.loads(line) for line in (RECORDINGS / f"{client}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("client", [*RECORDED, "open_webui"])
def test_a_clients_requests_are_served(server, client):
    last_id = None
    for request in requests_of(client):
        if "form" in request:
            replay_form(server, request["path"], request["form"])
        else:
            follows = request["json"].get("previous_response_id")
            body = request["json"] | ({"previous_response_id": last_id} if follows else {})
            last_id = replay_json(server, request["path"], body)
