"""What a client may not learn: the server's files, and what other clients have sent."""

import errno
import shutil
import sys

import httpx2 as httpx
import openai
import pytest
from client_calls import ask, clip, events, speak
from server_stages import Parrot, Singer, parrot_engine, user
from serving import serving

from omni_runtime import AsyncOmni

SECRET = "/srv/secret-place"


@pytest.fixture(scope="module")
def server():
    with parrot_engine() as omni, serving(omni) as server:
        yield server


def logged_for(caplog, response):
    request_id = response.headers["x-request-id"]
    assert request_id in response.text
    records = [record for record in caplog.records if request_id in record.getMessage()]
    return "\n".join(map(caplog.handler.format, records))


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (f"cannot read {SECRET}", "stage 'writer' failed on this request ("),
        (f"CUDA out of memory in {SECRET}", "this request: it ran out of memory ("),
    ],
)
def test_a_stages_error_goes_to_the_log_and_its_kind_to_the_client(server, caplog, error, told):
    response = server.http.post("/v1/chat/completions", json={"messages": user(f"raise {error}")})
    assert (response.status_code, SECRET in response.text) == (500, False)
    assert told in response.json()["error"]["message"]
    assert error in logged_for(caplog, response)
    assert "Stage 'writer' failed on chatcmpl-" in logged_for(caplog, response)


def test_nor_does_a_stream_quote_it(server, caplog, tmp_path):
    body = {"messages": user(f"a block:{tmp_path}/go break-step"), "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        (tmp_path / "go").touch()
        response.read()
    assert "broke" not in events(response.text)[-1]["error"]["message"]
    assert "the step broke" in logged_for(caplog, response)


def test_nor_does_a_503_or_the_servers_own_failure(caplog, monkeypatch):
    with parrot_engine() as omni, serving(omni, enable_profiler=True) as server:
        for _ in range(3):
            plan = omni._coordinator._router.by_stage[2][0].plan
            omni._coordinator.on_death(plan, f"MemoryError in {SECRET}", while_starting=True)

        async def full_disk(**_):
            raise OSError(errno.ENOSPC, "no room", SECRET)

        monkeypatch.setattr(omni, "stop_profile", full_disk)
        monkeypatch.setattr(omni, "start_profile", lambda **_: {}[SECRET])
        dead = "stage 'speaker' keeps failing: it ran out of memory"
        assert SECRET not in server.http.get("/status").text + server.http.get("/metrics").text
        for response, told in [
            (server.http.get("/health"), dead),
            (server.http.post("/v1/audio/speech", json={"input": "a"}), dead),
            (server.http.post("/stop_profile"), "No space left on device"),
            (server.http.post("/start_profile"), "the server failed ("),
        ]:
            assert (told in response.text, SECRET in response.text) == (True, False)
            assert SECRET in logged_for(caplog, response)


def test_every_response_has_an_id_of_the_servers_own(server):
    reply = ask(server, extra_headers={"x-request-id": "mine"})
    assert reply.id == f"chatcmpl-{reply._request_id}" != "chatcmpl-mine"
    preflight = {"origin": "https://page.test", "access-control-request-method": "POST"}
    with serving(server.omni, api_key=["k"], allowed_origins=["https://page.test"]) as other:
        responses = [
            *(server.http.get(path) for path in ("/", "/health", "/metrics", "/absent")),
            server.http.post("/v1/audio/speech"),
            speak(server).response,
            other.http.get("/status"),
            other.http.options("/v1/audio/speech", headers=preflight),
        ]
    assert len({response.headers["x-request-id"] for response in responses}) == len(responses)


def test_the_access_log_and_uvicorns_own_lines_have_the_id(server, capsys):
    with serving(server.omni, access_log=True) as logged:
        absent = logged.http.get("/no%0Aroute?key=secret").headers["x-request-id"]
        body = {"input": "that is enough of it", "response_format": "pcm"}
        with (
            logged.http.stream("POST", "/v1/audio/speech", json=body) as cut,
            pytest.raises(httpx.RemoteProtocolError),
        ):
            cut.read()
    first, *others = capsys.readouterr().err.splitlines()
    assert first.split()[1:-1] == [absent, "127.0.0.1", "GET", "/no%0Aroute", "404"]
    assert all(cut.headers["x-request-id"] in line for line in others)
    assert "without completing response" in others[-1]


def test_no_answer_names_the_folder_of_a_model_or_voice(tiny_vlm, tiny_voice, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"junk")
    shutil.copy(f"{tiny_voice}.json", tmp_path / "broken.onnx.json")
    voices = {"voice": tiny_voice, "voices": [str(tmp_path / "broken.onnx")]}
    with (
        AsyncOmni(tiny_vlm, executor="inline", stage_0_devices="cpu", **voices) as omni,
        serving(omni, served_model_name=[]) as server,
    ):
        chat = {"messages": user("a"), "max_tokens": 2}
        listings = ("/v1/models", "/v1/models/", "/v1/models/x", "/v1/audio/voices")
        responses = [
            server.http.post("/v1/audio/speech", json={"input": "a", "voice": "broken"}),
            server.http.post("/v1/chat/completions", json=chat),
            server.http.post("/v1/chat/completions", json=chat | {"stream": True}),
            *map(server.http.get, (*listings, "/health", "/status", "/metrics")),
        ]
        assert not [r.text for r in responses if tmp_path.parent.name in r.text]
        assert responses[0].status_code == 500
        assert [model.id for model in server.client.models.list()] == [tiny_vlm.name]
        for name in (tiny_vlm.name, str(tiny_vlm)):
            assert server.client.chat.completions.create(model=name, **chat).model == name


def test_a_hub_id_is_served_whole():
    with parrot_engine(model="some/model") as omni, serving(omni, served_model_name=[]) as server:
        assert [model.id for model in server.client.models.list()] == ["some/model"]


def test_cached_tokens_tell_only_of_a_callers_own_prompts(tiny_vlm):
    def is_hit(server, key="one", **fields):
        create = server.client.with_options(api_key=key).chat.completions.create
        reply = create(model="", messages=user("My PIN is 1234. " * 3), max_tokens=1, **fields)
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    options = {"executor": "inline", "output_modalities": ["text"], "stage_0_devices": "cpu"}
    with AsyncOmni(tiny_vlm, **options) as omni, serving(omni, api_key=["one", "two"]) as server:
        names = ("user", "safety_identifier", "cache_salt")
        for caller in [{}, {"key": "two"}, *({"extra_body": {name: "ann"}} for name in names)]:
            assert [is_hit(server, **caller), is_hit(server, **caller)] == [False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="loopback has one address on this platform")
def test_without_a_key_each_address_is_a_caller_on_every_route(server):
    transport = httpx.HTTPTransport(local_address="127.0.0.2", verify=False)
    salts = []
    with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as second:
        for http in (server.http, second):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http)
            client.chat.completions.create(model="", messages=user("a"))
            client.audio.speech.create(model="", input="a", voice="Ann")
            client.audio.transcriptions.create(model="", file=clip(9))
            salts.append({request.prompt.cache_salt for request in Parrot.requests[-3:]})
    assert (len(salts[0]), len(salts[1]), salts[0] == salts[1]) == (1, 1, False)


def test_the_last_stage_knows_the_callers_salt(server, monkeypatch):
    seen = []
    monkeypatch.setattr(Singer, "prepare", lambda _, request: seen.append(request.cache_salt))
    speak(server)
    assert seen == [Parrot.requests[-1].prompt.cache_salt] != [""]
