"""The API's routes, through OpenAI's client."""

import base64
import io
import wave

import httpx2 as httpx
import numpy as np
import openai
import pytest
import soundfile
from client_calls import SPOKEN, WORDS, ask, clip, events, speak
from helpers import TOY
from scipy.signal import correlate
from server_stages import Parrot, decoded, parrot_engine, sung, user
from serving import serving

from omni_runtime import AsyncOmni
from omni_runtime.samples import sample_image
from omni_runtime.server.service import Service
from omni_runtime.server.settings import ServerSettings

CONTAINERS = {"wav": "wav", "flac": "flac", "mp3": "mp3", "opus": "ogg", "aac": "aac"}


@pytest.fixture(scope="module")
def server():
    with parrot_engine() as omni, serving(omni) as server:
        yield server


def check_sound(data, audio_format):
    """Encoded a piece at a time, a lossy format would have gaps, and fall out of step."""
    expected = sung(WORDS)
    if audio_format == "pcm":
        assert data == expected.tobytes()
        return
    container, samples = decoded(data)
    assert container == CONTAINERS[audio_format]
    if audio_format in ("wav", "flac"):
        assert np.array_equal(samples, expected)
        return
    assert 0 <= len(samples) - len(expected) < 2400
    delay = correlate(samples.astype(float), expected.astype(float), "valid").argmax()
    error = samples[delay : delay + len(expected)] - expected.astype(float)
    assert error.std() < 0.1 * expected.std()


def test_models_and_voices(server):
    assert [model.id for model in server.client.models.list()] == ["omni"]
    assert server.client.models.retrieve("omni").output_modalities == ["text", "audio"]
    with pytest.raises(openai.NotFoundError, match="this server has 'omni'"):
        server.client.models.retrieve("other/model")
    assert server.client.get("/audio/voices", cast_to=object) == {"voices": ["Ann", "Bob"]}


def test_chat_is_text_alone_unless_speech_is_asked_for(server):
    reply = ask(server)
    assert (reply.choices[0].message.content, reply.choices[0].message.audio) == (f"{WORDS} ", None)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 6)
    assert not Parrot.requests[-1].has_consumer


@pytest.mark.parametrize("audio_format", [*CONTAINERS, "pcm"])
def test_every_format_whole_and_streamed(server, audio_format):
    spoken = SPOKEN | {"audio": {"voice": "alloy", "format": audio_format}}
    message = ask(server, **spoken).choices[0].message
    assert message.content == message.audio.transcript == f"{WORDS} "
    check_sound(base64.b64decode(message.audio.data), audio_format)
    check_sound(speak(server, response_format=audio_format).content, audio_format)
    streamed = speak(server, response_format=audio_format, stream_format="audio")
    assert "content-length" not in streamed.response.headers
    check_sound(streamed.content, audio_format)
    *deltas, done = events(speak(server, response_format=audio_format, stream_format="sse").text)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "stop")
    check_sound(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), audio_format)


def test_the_clients_own_helper_joins_a_stream(server):
    fields = {"model": "omni", "messages": user(WORDS), "stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(**fields, **SPOKEN) as stream:
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert message.content == message.audio.transcript == f"{WORDS} "
    assert message.audio.expires_at > reply.created
    check_sound(base64.b64decode(message.audio.data), "pcm")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 6)


@pytest.mark.parametrize("audio_format", ["pcm", "mp3", "opus", "aac"])
def test_speech_arrives_before_its_end(server, audio_format):
    fields = {"input": "forever", "voice": "Ann", "response_format": audio_format}
    with server.client.audio.speech.with_streaming_response.create(model="", **fields) as response:
        assert len(next(response.iter_bytes(4000))) == 4000


def test_speech_defaults_and_speed(server):
    assert speak(server).response.headers["content-type"] == "audio/mpeg"
    for speed in (0.25, 1.5, 4):
        with wave.open(io.BytesIO(speak(server, response_format="wav", speed=speed).content)) as f:
            count, samples = f.getnframes(), np.frombuffer(f.readframes(-1), "<i2")
        assert count == len(samples) == pytest.approx(len(sung(WORDS)) / speed, rel=0.1)
        pitch = np.abs(np.fft.rfft(samples)).argmax() * 24000 / count
        assert pitch == pytest.approx(480, abs=5)


@pytest.mark.parametrize(
    ("text", "reasons"),
    [
        ("all is said", ("stop", None)),
        ("a loop of it", ("length", "repetition")),
        ("that is enough of it", ("length", "incomplete_speech")),
    ],
)
def test_a_chat_says_how_it_ended(server, text, reasons):
    *_, last = ask(server, text, stream=True, **SPOKEN)
    for choice in (ask(server, text, **SPOKEN).choices[0], last.choices[0]):
        assert (choice.finish_reason, choice.stop_reason) == reasons


def test_speech_that_was_cut_never_passes_for_whole(server):
    text, reasons = "that is enough of it", ("length", "incomplete_speech")
    headers = speak(server, text, response_format="wav").response.headers
    assert (headers["x-finish-reason"], headers["x-stop-reason"]) == reasons
    done = events(speak(server, text, stream_format="sse").text)[-1]
    assert (done["finish_reason"], done["stop_reason"]) == reasons
    heard, body = bytearray(), {"input": text, "response_format": "pcm"}
    with (
        server.http.stream("POST", "/v1/audio/speech", json=body) as response,
        pytest.raises(httpx.RemoteProtocolError, match="incomplete"),
    ):
        for piece in response.iter_raw():
            heard += piece
    assert heard == sung("that is enough").tobytes()


def test_a_transcript_that_was_cut_says_so(server):
    create = server.client.audio.transcriptions.with_raw_response.create
    fields, reasons = {"model": "", "file": clip(9), "language": "loop"}, ("length", "repetition")
    for result in (create(**fields).parse(), list(create(**fields, stream=True).parse())[-1]):
        assert (result.finish_reason, result.stop_reason) == reasons
    headers = create(**fields, response_format="text").headers
    assert (headers["x-finish-reason"], headers["x-stop-reason"]) == reasons


def test_detail_and_a_random_seed_reach_the_stage(server):
    sample_image().save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    details = ["low", "auto", "high"]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": d}} for d in details]
    server.client.chat.completions.create(model="omni", messages=user(*parts))
    assert Parrot.requests[-1].prompt.image_details() == details
    for seed in (-1, -1, 7):
        speak(server, "a", extra_body={"seed": seed})
    seeds = [request.sampling.seed for request in Parrot.requests[-3:]]
    assert (len({-1, *seeds}), seeds[-1]) == (4, 7)


def test_a_voice_is_a_name_on_offer_or_a_clip(server):
    for given, taken in [("shimmer", None), ("bob", "Bob"), ({"id": "Ann"}, "Ann")]:
        speak(server, "a", given)
        assert Parrot.requests[-1].voice == taken
    url = f"data:audio/wav;base64,{base64.b64encode(clip(700)).decode()}"
    speak(server, "a", extra_body={"ref_audio": url})
    ask(server, "a", modalities=["audio"], audio={"ref_audio": url})
    ask(server, "a", modalities=["audio"], extra_body={"voice": url})
    assert [len(request.voice.samples) for request in Parrot.requests[-3:]] == [700] * 3


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring translations.
def test_transcriptions(server):
    create = server.client.audio.transcriptions.create
    assert create(model="omni", file=clip(900_000)).text == "900000 None "
    assert create(model="omni", file=clip(9), language="de", response_format="text") == "9 de \n"
    assert create(model="omni", file=clip(9), prompt="Zoë").usage.output_tokens == 2
    assert Parrot.requests[-1].prompt.hint == "Zoë"
    server.client.audio.translations.create(model="omni", file=clip(9))
    assert Parrot.requests[-1].prompt.translate
    *deltas, done = create(model="omni", file=clip(9), stream=True)
    assert ([delta.delta for delta in deltas], done.text) == (["9 ", "None "], "9 None ")
    for fields, problem in [
        ({"file": b"junk"}, "cannot decode the audio"),
        ({"file": b""}, "the file is empty"),
        ({"response_format": "srt"}, "hears by itself, and gives no times"),
        ({"response_format": "verbose_json"}, "add the hearing stage"),
        ({"temperature": "warm"}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=problem):
            create(**{"model": "omni", "file": clip(9)} | fields)


@pytest.mark.parametrize(
    ("request_parts", "status", "problem"),
    [
        ({"json": {"file": "a.wav"}}, 415, "multipart/form-data"),
        ({"files": {"file": (None, "/some/path.wav")}}, 400, "must be an uploaded file"),
        ({"files": {"model": (None, "omni")}}, 400, "'file' is required"),
        ({"files": [("file", b"a"), ("file", b"b")]}, 400, "Too many files"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
            "cannot read the form",
        ),
    ],
)
def test_a_bad_form(server, request_parts, status, problem):
    response = server.http.post("/v1/audio/transcriptions", **request_parts)
    assert response.status_code == status
    assert problem in response.json()["error"]["message"]


def test_an_earlier_spoken_reply_goes_back_as_its_words(server):
    first = ask(server, "first words", **SPOKEN | {"modalities": ["audio"]}).choices[0].message
    assert first.content is None
    opening, *_ = ask(server, "second words", stream=True, **SPOKEN)
    by_id = {
        "role": "assistant",
        "audio": {"id": opening.choices[0].delta.to_dict()["audio"]["id"]},
    }
    history = [*user("a"), first, *user("b"), by_id, *user("c")]
    server.client.chat.completions.create(model="omni", messages=history)
    seen = [message["content"][0]["text"] for message in Parrot.requests[-1].prompt.messages]
    assert seen == ["a", "first words ", "b", "second words ", "c"]
    with pytest.raises(openai.BadRequestError, match="send its transcript"):
        server.client.chat.completions.create(
            model="omni", messages=[{"role": "assistant", "audio": {"id": "gone"}}]
        )


def test_the_least_recently_used_transcript_is_forgotten(server):
    transcripts = Service(server.omni, ServerSettings()).transcripts
    for name in "abc":
        transcripts[name] = name * 25_000_000
        assert transcripts.get("a")
    assert sorted(transcripts) == ["a", "c"]


def test_vllm_omnis_style(server):
    with serving(server.omni, response_style="vllm-omni") as other:
        check_sound(base64.b64decode(ask(other).choices[0].message.audio.data), "wav")
        assert ask(other, modalities=["text"]).choices[0].message.audio is None
        chunks = list(ask(other, stream=True))
        check_sound(speak(other).content, "wav")
        assert events(speak(other, extra_body={"stream": True}).text)[-1]["usage"]
    contents = {
        kind: [c.choices[0].delta.content or "" for c in chunks if c.modality == kind]
        for kind in ("text", "audio")
    }
    assert "".join(contents["text"]) == f"{WORDS} "
    files = [io.BytesIO(base64.b64decode(content)) for content in contents["audio"]]
    pieces = [soundfile.read(file, dtype="int16")[0] for file in files]
    assert np.array_equal(np.concatenate(pieces), sung(WORDS))
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_a_route_that_the_pipeline_cannot_serve_says_so():
    with AsyncOmni(deploy_config=TOY, executor="inline") as omni, serving(omni) as server:
        with pytest.raises(openai.BadRequestError, match="cannot speak"):
            speak(server)
        with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
            server.client.audio.transcriptions.create(model="omni", file=clip(9))
    with parrot_engine(output_modalities=["text"]) as omni, serving(omni) as server:
        for call in (lambda: speak(server), lambda: ask(server, **SPOKEN)):
            with pytest.raises(openai.BadRequestError, match="makes no audio"):
                call()


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": "a" * 4097}, "input", "the limit is 4,096"),
        ({"input": 7}, "input", "valid string"),
        ({"input": " "}, None, "no text to speak"),
        ({"input": "refuse"}, None, "the parrot refuses"),
        ({"voice": "Bop"}, "voice", "did you mean 'Bob'"),
        ({"speed": 0}, "speed", "0.25"),
        ({"seed": 2**70}, None, "seed"),
        ({"response_format": "ogg"}, "response_format", "'opus'"),
        ({"sample_rate": 8000}, "sample_rate", "not supported"),
        ({"formt": "wav"}, "formt", "unknown key"),
        ({"k" * 999: 1}, "k" * 200, "unknown key"),
    ],
)
def test_a_bad_speech_request(server, fields, param, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as caught:
        speak(server, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": []}, "at least 1"),
        ({"temperature": -1}, "temperature"),
        ({"function_call": {"name": "f"}}, 'leave it out, or give "none"'),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"stop": ["a"] * 4097}, "4,096 characters"),
        ({"bad_words": ["a" * 4097]}, "4,096 characters"),
        ({"sampling_params_list": [{"stop_token_ids": [1] * 4097}]}, "4,096"),
        ({"allowed_token_ids": [1] * 4097}, "4,096"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "4,096"),
        ({"sampling_params_list": [{"extra_args": {"a": "a" * 2**18}}]}, "262,144 bytes"),
        ({"chat_template_kwargs": {"enable_thinking": "a" * 2**18}}, "262,144 bytes"),
        ({"sampling_params_list": [{}] * 65}, "at most 64"),
        ({"sampling_params_list": [{"prompt_logprobs": 1}]}, "not supported"),
        ({"sampling_params_list": [{}] * 4}, "4 entries for 3"),
    ],
)
def test_a_bad_chat_request(server, fields, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        ask(server, extra_body=fields)


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"input": NaN}', b"[" * 9999])
def test_a_body_that_is_no_json_object(server, body):
    for route in ("chat/completions", "audio/speech"):
        response = server.http.post(f"/v1/{route}", content=body)
        assert response.status_code == 400
        assert "JSON" in response.json()["error"]["message"]


def test_a_client_that_offers_http2_is_served(server):
    """As Java's own client does by default."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    for _ in range(2):  # The second on the same connection.
        assert ask(server, extra_headers=offer).choices[0].message.content == f"{WORDS} "


def test_unknown_routes_and_methods(server):
    for method, path, status, problem in [
        ("POST", "/v1/embeddings", 404, "no route POST /v1/embeddings"),
        ("GET", "/v1/audio/speech", 405, "no route GET"),
        ("POST", "/start_profile", 404, "--enable-profiler"),
        ("GET", "/playground/..%2fapp.py", 404, "no route"),
    ]:
        response = server.http.request(method, path)
        assert response.status_code == status
        assert problem in response.json()["error"]["message"]
