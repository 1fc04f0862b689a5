"""The routes of a pipeline with a hearing stage. OpenAI's own types check the replies."""

import base64
from pathlib import Path

import openai
import pytest
from client_calls import SPOKEN, ask, clip, events
from helpers import wait_until
from openai.types import audio as types
from prometheus_client.parser import text_string_to_metric_families
from server_stages import hearing_engine, parrot_engine, user
from serving import serving
from subtitle_reader import cues
from toy_ears import EARS, Ears

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring translations.

CLIP, TEXT = clip(40_000), "Second 0. Second 1. Second 2."


@pytest.fixture(scope="module")
def server():
    with hearing_engine() as omni, serving(omni) as server:
        yield server


def post(server, route="transcriptions", **fields):
    create = getattr(server.client.audio, route).with_raw_response.create
    response = create(**{"model": "omni", "file": CLIP} | fields).http_response
    response.read()
    return response


def verbose(server, **fields):
    content = post(server, response_format="verbose_json", **fields).content
    return types.TranscriptionVerbose.model_validate_json(content, strict=True)


def test_json_has_the_text_and_the_seconds(server):
    reply = types.Transcription.model_validate_json(post(server).content, strict=True)
    assert reply.to_dict() == {"text": TEXT, "usage": {"type": "duration", "seconds": 3}}


def test_verbose_json_has_the_times_that_were_asked_for(server):
    reply = verbose(server, language="de")
    assert (reply.text, reply.language, reply.duration, reply.words) == (TEXT, "german", 2.5, None)
    assert [(s.id, s.start, s.end) for s in reply.segments] == [(n, n, n + 0.9) for n in range(3)]
    assert (reply.segments[1].text, reply.segments[1].avg_logprob) == (" Second 1.", -0.25)
    words = verbose(server, timestamp_granularities=["word"])
    assert (words.segments, [word.word for word in words.words]) == (None, TEXT.split())
    assert (words.words[3].start, words.words[3].end) == (1.45, 1.9)
    for levels in (["word", "segment"], ["segment", "word"]):
        both = verbose(server, timestamp_granularities=levels, language="de")
        assert (both.words, both.segments) == (words.words, reply.segments)


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
@pytest.mark.parametrize(("name", "kind"), [("srt", "application/x-subrip"), ("vtt", "text/vtt")])
def test_subtitles(server, route, name, kind):
    response = post(server, route, response_format=name)
    assert response.headers["content-type"] == f"{kind}; charset=utf-8"
    assert cues(response.content) == [(n, n + 0.9, f"Second {n}.") for n in range(3)]


def test_a_clip_without_words(server, monkeypatch):
    monkeypatch.setattr(Ears, "recognise", lambda *_: [])
    reply = verbose(server, timestamp_granularities=["word", "segment"])
    assert (reply.text, reply.language, reply.segments, reply.words) == ("", "", [], [])
    subtitles = [post(server, response_format=name).text for name in ("srt", "vtt")]
    assert subtitles == ["", "WEBVTT\n\n"]


def test_the_language_the_prompt_and_the_task_reach_the_stage(server, monkeypatch):
    monkeypatch.setattr(
        Ears, "recognise", lambda _, __, p: [f"{p.language} {p.hint} {p.translate}"]
    )
    assert post(server, language="auto", prompt="Zoë").json()["text"] == "auto Zoë False"
    fields = {"response_format": "verbose_json", "extra_body": {"language": "de"}, "prompt": "A"}
    content = post(server, "translations", **fields).content
    reply = types.TranslationVerbose.model_validate_json(content, strict=True)
    assert (reply.text, reply.language, reply.task) == ("de A True", "english", "translate")
    assert reply.segments[0].language == "de"


def test_a_stream_has_each_piece_with_its_progress_and_times(server):
    *deltas, done, _ = events(post(server, stream=True).text)
    pieces = [types.TranscriptionTextDeltaEvent.model_validate(e, strict=True) for e in deltas]
    assert [(piece.position, piece.duration) for piece in pieces] == [(n, 2.5) for n in (1, 2, 2.5)]
    done = types.TranscriptionTextDoneEvent.model_validate(done, strict=True)
    assert "".join(piece.delta for piece in pieces) == done.text == TEXT
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    whole, deltas = post(server, **fields).json(), events(post(server, stream=True, **fields).text)
    for key in ("segments", "words"):
        assert [entry for delta in deltas[:-2] for entry in delta[key]] == whole[key]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (
            {"timestamp_granularities": ["letter"], "response_format": "verbose_json"},
            "timestamp_granularities",
        ),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"response_format": "diarized_json"}, "response_format"),
    ],
)
def test_what_cannot_be_given_is_refused(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        post(server, **fields)
    assert caught.value.param == param


def test_a_model_that_hears_gets_times_from_an_added_stage():
    with parrot_engine(**EARS) as omni, serving(omni) as server:
        assert len(verbose(server).segments) == 3


def test_a_chat_reply_says_what_was_heard(server):
    clips = [base64.b64encode(clip(length)).decode() for length in (20_000, 900)]
    parts = [{"type": "input_audio", "input_audio": {"data": c, "format": "wav"}} for c in clips]
    fields = {"model": "omni", "messages": [*user(parts[0]), *user(parts[1])]}
    create, heard = server.client.chat.completions.create, ["Second 0. Second 1.", "Second 0."]
    assert create(**fields).heard == heard
    first, *others = create(**fields, **SPOKEN, stream=True)
    assert (first.heard, first.choices[0].delta.role) == (heard, "assistant")
    assert not any("heard" in chunk.to_dict() for chunk in [*others, ask(server)])


def test_health_metrics_and_profiles_follow_the_stage(tmp_path, monkeypatch):
    def state():
        return server.http.get("/status").json()["hearing"]["replicas"][0]["state"]

    def health():
        return server.http.get("/health").json()["status"]

    def metric(name):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        found = [s for family in families for s in family.samples if s.name == f"omni_{name}"]
        return {sample.labels.get("stage"): sample.value for sample in found}

    monkeypatch.setattr("omni_runtime.server.app._HEALTH_WAIT_S", 60)
    go, broken = tmp_path / "go", tmp_path / "broken"
    ears = {"loading_until": str(go), "broken_while": str(broken)}
    with (
        hearing_engine(hearing=ears, log_dir=tmp_path) as omni,
        serving(omni, enable_profiler=True) as server,
    ):
        omni.warm_up()
        assert (state(), health()) == ("starting", "healthy")
        broken.touch()
        go.touch()
        wait_until(lambda: state() == "idle")
        assert (health(), metric("stage_up")["hearing"]) == ("degraded", 0)
        broken.unlink()
        assert server.http.post("/start_profile", json={"stages": ["hearing"]}).is_success
        post(server)
        assert (health(), metric("stage_up")["hearing"]) == ("healthy", 1)
        assert metric("time_to_first_text_seconds_count") == {"hearing": 1}
        assert metric("transcribed_seconds_total") == {None: 2.5}
        timeline = Path(server.http.post("/stop_profile").json()["files"][-1])
        assert "hearing[0]" in timeline.read_text()
