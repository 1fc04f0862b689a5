"""The server in front of a tiny model: the Python API's results, and no 500 for bad values."""

import asyncio
import base64
import io

import numpy as np
import openai
import pytest
from client_calls import SPOKEN, clip, events
from helpers import media, write_video
from openai.types import Completion
from openai.types.responses import Response
from openai_types import valid, valid_events
from server_stages import user
from serving import serving
from toy_ears import EARS, Ears

from omni_runtime import AsyncOmni, SamplingParams
from omni_runtime.request.outputs import join
from omni_runtime.samples import sample_image, sample_video
from omni_runtime.server.routes.chat_request import ChatRequest
from omni_runtime.server.routes.completions import CompletionRequest
from omni_runtime.server.routes.responses.request import ResponseRequest
from omni_runtime.server.routes.speech import SpeechRequest


@pytest.fixture(scope="module")
def server(tiny_vlm, tiny_voice):
    options = {"executor": "inline", "voice": tiny_voice, "stage_0_devices": "cpu"}
    with AsyncOmni(tiny_vlm, **options, **EARS) as omni, serving(omni) as server:
        yield server


def encoded(data):
    return base64.b64encode(data).decode()


def directly(server, prompt, sampling=None):
    async def deltas():
        return [delta async for delta in server.omni.generate(prompt, sampling)]

    by_type = {}
    for delta in asyncio.run(deltas()):
        by_type.setdefault(delta.final_output_type, []).append(delta)
    return {kind: join(own) for kind, own in by_type.items()}


def check_samples(data, expected):
    assert len(expected) > 1000
    np.testing.assert_allclose(
        np.frombuffer(data, "<i2") / 2**15, expected.clip(-1, 1), atol=2**-14
    )


def test_a_picture_a_clip_and_a_video_give_what_the_python_api_does(server, tmp_path, monkeypatch):
    monkeypatch.setattr(Ears, "recognise", lambda _, samples, __: [f"{len(samples)}"])
    sample_image().save(picture := io.BytesIO(), "png")
    video, sound = write_video(tmp_path / "a.mp4", sample_video(3), 2).read_bytes(), clip(900)
    files = {"image": picture.getvalue(), "audio": sound, "video": video}
    values = {"temperature": 0.8, "seed": 3, "allowed_token_ids": list(range(64, 90))}
    prompt = {"messages": user(*map(media, files, files.values()), "Well?")}
    text, speech = directly(
        server, prompt, SamplingParams(max_tokens=9, logprobs=2, **values)
    ).values()

    messages = user(
        {"type": "image_url", "image_url": {"url": f"data:;base64,{encoded(files['image'])}"}},
        {"type": "input_audio", "input_audio": {"data": encoded(sound), "format": "wav"}},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encoded(video)}"}},
        "Well?",
    )
    fields = {"model": "omni", "messages": messages, "extra_body": values, **SPOKEN}
    fields |= {"max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for choice in (whole.choices[0], streamed.choices[0]):
        assert (choice.message.content, choice.finish_reason) == (text.text, "length")
        check_samples(base64.b64decode(choice.message.audio.data), speech.audio)
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 9
        total = sum(entry.logprob for entry in choice.logprobs.content)
        assert total == pytest.approx(text.outputs[0].cumulative_logprob, abs=1e-3)
    assert whole.heard == streamed.heard == text.heard == ["900"]
    assert whole.usage.total_tokens == len(text.prompt_token_ids) + 9
    assert server.client.audio.transcriptions.create(model="omni", file=sound).text == "900"


def test_responses_and_completions_give_what_the_python_api_does(server):
    values = {"temperature": 0.8, "seed": 3, "allowed_token_ids": list(range(64, 90))}
    sampling = SamplingParams(max_tokens=9, logprobs=2, **values)
    text = directly(server, {"messages": user("Well?")}, sampling)["text"]
    total = pytest.approx(text.outputs[0].cumulative_logprob, abs=1e-3)

    body = values | {"input": "Well?", "max_output_tokens": 9, "top_logprobs": 2}
    whole = valid(Response, server.http.post("/v1/responses", json=body))
    streamed = valid_events(server.http.post("/v1/responses", json=body | {"stream": True}))
    deltas = [event for event in streamed if event.type == "response.output_text.delta"]
    assert sum(entry.logprob for event in deltas for entry in event.logprobs) == total
    for response in (whole, streamed[-1].response):
        (part,) = response.output[0].content
        assert (part.text, response.usage.input_tokens) == (text.text, len(text.prompt_token_ids))
        assert sum(entry.logprob for entry in part.logprobs) == total
    assert server.client.responses.retrieve(whole.id).output_text == text.text

    body = values | {"prompt": text.prompt_token_ids, "max_tokens": 9, "logprobs": 2, "n": 2}
    first, second = valid(Completion, server.http.post("/v1/completions", json=body)).choices
    assert first.text == "".join(first.logprobs.tokens) == text.text != second.text
    assert (sum(first.logprobs.token_logprobs), first.logprobs.text_offset) == (total, [*range(9)])


def test_a_pdf_is_the_same_pages_on_both_routes(server):
    page = sample_image()
    page.save(file := io.BytesIO(), "pdf", save_all=True, append_images=[page.rotate(90)])
    data = {"file_data": f"data:application/pdf;base64,{encoded(file.getvalue())}"}
    prompt = {"messages": user({"type": "file", "file": {"file_data": file.getvalue()}})}
    text = directly(server, prompt | {"modalities": ["text"]}, SamplingParams(max_tokens=5))["text"]
    reply = server.client.chat.completions.create(
        model="omni", messages=user({"type": "file", "file": data}), max_tokens=5
    )
    response = server.client.responses.create(
        model="omni", input=user({"type": "input_file", **data}), max_output_tokens=5
    )
    assert reply.choices[0].message.content == response.output_text == text.text
    assert reply.usage.prompt_tokens == response.usage.input_tokens == len(text.prompt_token_ids)
    with pytest.raises(openai.BadRequestError, match="reads no local files"):
        server.client.chat.completions.create(
            model="omni", messages=user({"type": "file", "file": {"file_data": __file__}})
        )


def test_a_format_binds_the_reply_and_a_bad_schema_is_a_400(server):
    def reply(schema):
        form = {"type": "json_schema", "name": "n", "schema": schema}
        return server.client.responses.create(model="omni", input="a", text={"format": form})

    assert reply({"enum": ["yes", "no"]}).output_text in ('"yes"', '"no"')
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        reply({"type": "array", "uniqueItems": True})


def test_speech_equals_the_python_apis_and_piper_refuses_a_clip(server):
    fields = {"model": "omni", "input": "Say this.", "voice": "tiny", "response_format": "pcm"}
    expected = directly(server, {"speak": "Say this."})["audio"].audio
    check_samples(server.client.audio.speech.create(**fields).content, expected)
    done = events(server.client.audio.speech.create(**fields, stream_format="sse").text)[-1]
    assert done["usage"]["input_tokens"] == len("Say this.")  # A token is a byte.
    assert server.client.audio.speech.create(**fields | {"input": "..."}).content == b""
    url = f"data:;base64,{encoded(clip(900))}"
    with pytest.raises(openai.BadRequestError, match="cannot clone"):
        server.client.audio.speech.create(**fields | {"voice": url})
    with pytest.raises(openai.BadRequestError, match="cannot clone"):
        server.client.chat.completions.create(
            model="omni",
            messages=user("a"),
            modalities=["audio"],
            audio={"voice": url},
            stream=True,
        )


def test_no_value_of_any_field_gives_a_500(server):
    odd = [1e-320, 10**30, "\0", [10**9], {"1": 1e308}, [{"type": []}]]
    chat = {"messages": user("a"), "max_tokens": 2, "temperature": 1}
    options = ("do_image_splitting", "use_audio_in_video", "enable_thinking")
    part_types = ("text", "image", "image_url", "input_audio", "video_url")
    formats, item_keys = ("type", "json_schema", "schema"), ("type", "role", "content")
    cases = []
    for value in odd:
        changes = [
            *({key: value} for key in ChatRequest.model_fields),
            *({"sampling_params_list": [{key: value}]} for key in ("extra_args", "logprobs", "n")),
            *({"mm_processor_kwargs": {key: value}} for key in options),
            *({"messages": [user("a")[0] | {key: value}]} for key in ("role", "content")),
            *({"messages": user({"type": kind, kind: value})} for kind in part_types),
            {"messages": [{"role": "assistant", "audio": value}]},
            {"messages": [{"role": "assistant", "tool_calls": value}]},
            *({"response_format": {"type": "json_schema", key: value}} for key in formats),
        ]
        own = ResponseRequest.model_fields.keys() - ChatRequest.model_fields.keys()
        for change in [
            *({key: value} for key in (*own, "tools", "tool_choice")),
            *({"input": [{"role": "user", "content": "a", key: value}]} for key in item_keys),
            {"input": [{"type": "item_reference", "id": value}]},
            {"input": user({"type": value})},
            {"tools": [{"function": value}]},
        ]:
            cases.append(("responses", {"input": "a", "max_output_tokens": 2} | change))
        own = CompletionRequest.model_fields.keys() - ChatRequest.model_fields.keys()
        cases += [("completions", {"prompt": "a", "max_tokens": 2, key: value}) for key in own]
        cases += [("chat/completions", chat | change) for change in changes]
        cases += [
            ("audio/speech", {"input": "a", key: value}) for key in SpeechRequest.model_fields
        ]
    failures = []
    for route, body in cases:
        response = server.http.post(f"/v1/{route}", json=body)
        if response.status_code not in (200, 400, 404, 504):
            failures.append((body, response.text))
    assert not failures, "\n".join(map(str, failures))
