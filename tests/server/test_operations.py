"""Limits, failures, metrics, profiles and the end of a server."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2 as httpx
import openai
import pytest
from client_calls import SPOKEN, WORDS, ask, clip, events, sent_by_hand, speak
from helpers import TOY, live_counts, wait_until
from prometheus_client.parser import text_string_to_metric_families
from server_stages import parrot_engine, sung, user
from serving import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_runtime.server.app._HEALTH_WAIT_S", 60)
    options = {"max_requests": 2, "stage_2_num_replicas": 2, "log_dir": tmp_path}
    with parrot_engine(**options) as omni, serving(omni, enable_profiler=True) as server:
        yield server


def live(server):
    return live_counts(server.http.get("/status").json())


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s for s in samples if s.name == f"omni_{name}"]
        assert found, name
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    return total


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_429_until_its_clients_leave(server, stream):
    chat = {"messages": user("forever"), "stream": stream, **SPOKEN}
    with (
        sent_by_hand(server, "/v1/chat/completions", chat),
        sent_by_hand(server, "/v1/audio/speech", {"input": "forever", "stream": stream}),
    ):
        wait_until(lambda: live(server) == [2, 2, 2])
        with pytest.raises(openai.RateLimitError, match="max_requests") as caught:
            server.client.audio.transcriptions.create(model="omni", file=clip(500_000))
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.http.get("/health").json() == {"status": "healthy"}
    wait_until(lambda: live(server) == [0, 0, 0])
    assert ask(server).choices[0].finish_reason == "stop"
    total = metrics(server)
    assert [total("http_requests_total", status=s) for s in ("200", "429", "499")] == [1, 1, 2]


def test_an_error_has_its_status_before_the_first_bytes_and_is_noticed_later(server, tmp_path):
    brief = {"extra_body": {"timeout": 0.05}}
    with pytest.raises(openai.InternalServerError, match=r"504.*more than 0.05 s"):
        ask(server, "forever", **brief)
    with pytest.raises(openai.BadRequestError, match="refuses"):
        ask(server, "refuse", stream=True)
    with pytest.raises(openai.InternalServerError, match=r"500.*stage 'relay' failed"):
        speak(server, "break-relay")

    go = tmp_path / "go"
    late = f"word block:{go} break-step"

    def broken_speech(**fields):
        create = server.client.audio.speech.with_streaming_response.create
        go.unlink()
        with create(model="omni", voice="Ann", input=late, response_format="pcm", **fields) as sent:
            go.touch()
            return sent.text()

    stream = ask(server, late, stream=True)
    go.touch()
    with pytest.raises(openai.APIError, match="stage 'writer' failed"):
        list(stream)
    last = events(broken_speech(stream_format="sse"))[-1]
    assert (last["type"], last["error"]["code"]) == ("speech.audio.error", "stage_failed")
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        broken_speech()
    wait_until(lambda: live(server) == [0, 0, 0])


def test_health_follows_the_replicas(server):
    coordinator = server.omni._coordinator
    first, second = (replica.plan for replica in coordinator._router.by_stage[2])

    def health():
        response = server.http.get("/health")
        return response.status_code, response.json()["status"]

    coordinator.on_death(first, "the speaker is out of breath")
    assert health() == (200, "degraded")
    assert [metrics(server)("stage_up", stage="2", replica=r) for r in "01"] == [0, 1]
    assert speak(server, response_format="pcm").content == sung(WORDS).tobytes()
    for plan in [first, second] * 4:
        coordinator.on_death(plan, "the speaker is out of breath", while_starting=True)
    assert health() == (503, "unhealthy")
    assert "'speaker' keeps failing" in server.http.get("/health").json()["error"]["message"]
    with serving(server.omni, api_key=["secret"]) as guarded:
        assert guarded.http.get("/health").json() == {"status": "unhealthy"}
    with pytest.raises(openai.InternalServerError, match=r"503.*'speaker' keeps failing"):
        speak(server)
    assert ask(server).choices[0].message.content == f"{WORDS} "
    for plan in (first, second):
        coordinator.on_start(plan, "local")
    assert health() == (200, "healthy")
    server.omni.close()
    assert health() == (503, "unhealthy")
    assert metrics(server)("http_requests_total", status="503") == 1


def test_probes_share_one_slow_status(server, monkeypatch):
    calls = []

    async def frozen():
        calls.append(time.time())
        await asyncio.Event().wait()

    monkeypatch.setattr(server.omni, "status", frozen)
    monkeypatch.setattr("omni_runtime.server.app._HEALTH_WAIT_S", 0.01)
    assert [server.http.get("/health").json()["status"] for _ in range(3)] == ["degraded"] * 3
    assert len(calls) == 1


def test_metrics_by_stage_replica_and_edge(server):
    timing, seconds = ask(server, **SPOKEN).metrics, len(sung(WORDS)) / 24000
    wait_until(lambda: metrics(server)("http_requests_in_flight") == 0)
    total, speaker = metrics(server), {"stage": "2", "stage_name": "speaker", "replica": "0"}
    assert total("generation_tokens_total", model_name="omni") == 6
    assert total("audio_seconds_total", **speaker) == seconds
    first_audio = total("time_to_first_audio_seconds_sum", **speaker)
    assert first_audio == pytest.approx(timing["first_audio_ms"] / 1000)
    factor = total("real_time_factor_sum", **speaker)
    assert factor == pytest.approx(timing["e2e_ms"] / 1000 / seconds)
    assert total("stage_steps_total", stage_name="writer") == 6
    assert [total("stage_finished_requests_total", stage="2", replica=r) for r in "01"] == [1, 0]
    assert total("transfer_messages_total", from_stage="1", to_stage="2", to_replica="0") >= 6
    assert total("transfer_messages_total", from_stage="2", to_stage="caller") >= 6


def test_a_profile_is_written_before_the_answer(server, tmp_path):
    def call(route, **body):
        return server.client.post(f"{server.url}/{route}_profile", body=body, cast_to=object)

    with pytest.raises(openai.BadRequestError, match="no stage 7"):
        call("start", stages=[7])
    assert call("start", stages=[0, 1]) == {"status": "SUCCESS"}
    request_id = ask(server, **SPOKEN).id
    files = [Path(name) for name in call("stop")["files"]]
    assert {path.parent for path in files} == {tmp_path}
    timeline = files[-1].read_text()
    assert request_id in timeline
    assert ("relay[0]" in timeline, "speaker[0]" in timeline) == (True, False)
    assert server.http.post("/stop_profile").json() == {"status": "SUCCESS", "files": []}


def test_sigterm_lets_requests_finish_and_a_second_ends_them(tmp_path):
    flags = f"--deploy-config {TOY} --executor inline --port 0 --drain-timeout 100"
    flags += " --served-model-name omni --set stage_0_class=server_stages:Parrot"
    command = [sys.executable, "-m", "omni_runtime", "serve", *flags.split()]
    paths = os.pathsep.join(filter(None, [str(TOY.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMNI_RUNTIME_API_KEY": "secret", "PYTHONPATH": paths}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            http = httpx.Client(base_url=url, trust_env=False, timeout=120)
            assert http.get("/v1/models").status_code == 401
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", http_client=http)
            text = f"one block:{tmp_path}/go two"
            endless, finite = (
                client.chat.completions.create(model="omni", messages=user(words), stream=True)
                for words in ("forever", text)
            )
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                wait_until(lambda: not http.get("/health"))
            (tmp_path / "go").touch()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in finite) == f"{text} "
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(endless)
            assert process.wait(60) == 0
        finally:
            process.kill()
