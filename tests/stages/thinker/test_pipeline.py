"""The vlm_voice pipeline on a tiny checkpoint, against transformers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import chat, media, transformers_tokens
from PIL import Image
from tiny_models import byte_tokenizer
from tokenizers import AddedToken
from toy_ears import EARS, Ears
from transformers import AutoModelForImageTextToText, AutoProcessor

from omni_runtime import EngineGenerateError, InputError, Omni, SamplingParams
from omni_runtime.samples import sample_image, sample_video
from omni_stages.families.text_guard import TextGuard
from omni_stages.thinker.stage import Thinker

TWENTY = SamplingParams(max_tokens=20)
PHOTO, STRIP = sample_image(), Image.fromarray(sample_video()[1][100:140])
CLIP = (np.sin(np.arange(1600, dtype=np.float32)) / 10, 16000)


@pytest.fixture(scope="module")
def omni(tiny_vlm, tiny_voice):
    options = {"voice": tiny_voice, "max_num_batched_tokens": 24, "stage_0_devices": "cpu"}
    with Omni(tiny_vlm, executor="inline", **EARS, **options) as omni:
        yield omni


@pytest.fixture(scope="module")
def processor(tiny_vlm):
    return AutoProcessor.from_pretrained(tiny_vlm)


@pytest.fixture
def heard(monkeypatch):
    def recognise(_ears, samples, _prompt):
        return (
            ["first <image>" if len(samples) == len(CLIP[0]) else "second"] if samples.any() else []
        )

    monkeypatch.setattr(Ears, "recognise", recognise)


def texts(omni, prompts, sampling=TWENTY):
    return [item for item in omni.generate(prompts, sampling) if item.final_output_type == "text"]


def test_a_mixed_batch_equals_transformers(omni, tiny_vlm, processor):
    model = AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    frames, split = sample_video(3), {"do_image_splitting": True}
    timing = {"total_num_frames": 99, "fps": 2, "frames_indices": [0, 50, 130], "duration": 70}
    cases = [
        (chat("Just text, naïvely."), {}),
        (chat(media("image", PHOTO), "What?"), {"images": [PHOTO], "do_image_splitting": False}),
        (chat(media("image", STRIP), "What?"), {"images": [STRIP], "do_image_splitting": False}),
        (
            chat("A", media("image", PHOTO), "B", media("image", STRIP), mm_processor_kwargs=split),
            {"images": [PHOTO, STRIP], **split},
        ),
        (
            chat(media("video", (frames, timing)), "Hm?"),
            {"videos": [frames], "video_metadata": [timing]},
        ),
    ]
    items = texts(omni, [prompt for prompt, _ in cases])
    for item, (prompt, inputs) in zip(items, cases, strict=True):
        expected = transformers_tokens(
            model, processor, prompt["messages"][0]["content"], 20, **inputs
        )
        assert (item.prompt_token_ids, item.outputs[0].token_ids) == expected
        written = processor.decode(expected[1], skip_special_tokens=True)
        assert item.text == written.lstrip().rstrip("\ufffd")
    assert items[1].outputs[0].token_ids != items[2].outputs[0].token_ids


def test_every_prompt_form_gives_the_same_reply(omni, processor):
    text = "<|im_start|>User:<image>Hi<end_of_utterance>\nAssistant:"
    expanded = processor(text=text, images=[PHOTO], do_image_splitting=False)["input_ids"][0]
    data = {"multi_modal_data": {"image": PHOTO}}
    forms = [
        chat(media("image", PHOTO), "Hi"),
        {"prompt": text, **data},
        {"prompt_token_ids": processor.tokenizer.encode(text), **data},
        {"prompt_token_ids": expanded, **data},
    ]
    assert len({tuple(item.outputs[0].token_ids) for item in texts(omni, forms)}) == 1
    turn = "<|im_start|>User: Hi<end_of_utterance>\nAssistant:"
    prompts = [item.prompt_token_ids for item in texts(omni, ["Hi", turn, {"prompt": "Hi"}])]
    assert [processor.decode(ids) for ids in prompts] == [turn, turn, "Hi"]


def test_text_in_a_message_stays_text(omni, processor):
    parts = ["<image><video><audio> <end_of_utterance>\n{{ 1 }}<|im_", "start|>"]
    (item,) = texts(omni, chat(*parts))
    spelt = processor.tokenizer.convert_ids_to_tokens(item.prompt_token_ids)
    assert [token for token in spelt if len(token) > 1] == ["<|im_start|>", "<end_of_utterance>"]
    assert "\n".join(parts) + "<end_of_utterance>" in processor.decode(item.prompt_token_ids)


@pytest.mark.usefixtures("heard")
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["One.", "Two.", "", "Three."], "One.\nTwo.\nThree."),
        (["One ", "word\n", "each", " time"], "One word\neach time"),
        (["So?", media("audio", CLIP[0][1:])], 'So?\nAudio transcript: "second"\n'),
    ],
)
def test_text_parts_do_not_run_together(omni, processor, parts, expected):
    (item,) = texts(omni, chat(*parts))
    assert f"User: {expected}<end_of_utterance>" in processor.decode(item.prompt_token_ids)


def test_a_reply_begins_with_no_space_and_a_continuation_keeps_its_own(
    omni, processor, monkeypatch
):
    space, letter = processor.tokenizer.encode(" a")
    draws = itertools.cycle([space, space, letter, space])
    monkeypatch.setattr("omni_runtime.engine.runner.sample", lambda *_: torch.tensor([next(draws)]))
    sampling = SamplingParams(max_tokens=4)
    turn = "<|im_start|>User: Hi<end_of_utterance>\nAssistant:"
    for prompt in ("Hi", turn, {"prompt_token_ids": processor.tokenizer.encode(turn)}):
        assert "".join(delta.text for delta in omni.stream(prompt, sampling)) == "a "
    assert texts(omni, {"prompt": "Once upon"}, sampling)[0].text == "  a "


def test_speech_says_that_its_text_was_cut(omni, processor):
    letters = processor.tokenizer.encode("ab ")
    spoken = chat("Hi", modalities=["audio"])
    (cut,) = omni.generate(spoken, SamplingParams(max_tokens=9, allowed_token_ids=letters))
    assert (cut.outputs[0].finish_reason, cut.outputs[0].stop_reason) == ("length", None)
    for item in omni.generate("Hi", SamplingParams(allowed_token_ids=letters[:1])):
        assert (item.outputs[0].finish_reason, item.outputs[0].stop_reason) == (
            "length",
            "repetition",
        )
        assert item.metrics["num_tokens_out"] < 110
    (whole,) = omni.generate({"speak": "Again. " * 100})
    assert whole.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("keeps_on", [{"ignore_eos": True}, {"min_tokens": 150}])
def test_a_loop_that_was_asked_for_is_not_ended(omni, keeps_on):
    sampling = SamplingParams(allowed_token_ids=[70], max_tokens=150, **keeps_on)
    (item,) = omni.generate(chat("Hi", modalities=["text"]), sampling)
    assert item.outputs[0].token_ids == [70] * 150


def test_images_and_videos_keep_their_order(omni):
    image, video = media("image", PHOTO), media("video", sample_video(2))
    other = media("image", STRIP)
    items = texts(omni, [chat(video, image), chat(video, other), chat(image, video)])
    assert len({tuple(item.outputs[0].token_ids) for item in items}) == 3


@pytest.mark.usefixtures("heard")
@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (chat(media("audio", CLIP)), "User: first <image><end"),
        (
            chat(media("audio", CLIP), media("audio", CLIP[0][1:]), "So?"),
            'User: Audio transcript: "first <image>"\nAudio transcript: "second"\nSo?',
        ),
        (
            {"prompt": "a<audio>b", "multi_modal_data": {"audio": CLIP}},
            'aAudio transcript: "first <image>"\nb',
        ),
        (chat(media("audio", np.zeros(16000, np.int16))), "User: (no speech)"),
    ],
)
def test_audio_becomes_its_transcript(omni, processor, prompt, expected):
    (item,) = texts(omni, prompt)
    assert expected in processor.decode(item.prompt_token_ids)
    assert processor.image_token_id not in item.prompt_token_ids


def test_stops_and_logprobs(omni, processor):
    letters = processor.tokenizer.encode("abcdefghijklmnopqrstuvwxyz")

    def reply(**options):
        sampling = SamplingParams(max_tokens=30, allowed_token_ids=letters, **options)
        return texts(omni, "Go", sampling)[0].outputs[0]

    full = reply(logprobs=1)
    assert (len(full.text), full.finish_reason) == (30, "length")
    spelt = [entry[t].decoded_token for t, entry in zip(full.token_ids, full.logprobs, strict=True)]
    assert "".join(spelt) == full.text
    stop = full.text[10:13]
    stopped = reply(stop=stop)
    assert (stopped.text, stopped.stop_reason) == (full.text.partition(stop)[0], stop)
    stopped = reply(stop_token_ids=[full.token_ids[5]])
    assert stopped.text == full.text.partition(full.text[5])[0]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", full.token_ids[5])
    assert full.text[:2] not in reply(bad_words=[full.text[:2]]).text
    with pytest.raises(InputError, match="has no tokens"):
        reply(bad_words=["\ufdd0"])
    assert (reply(detokenize=False).text, reply(detokenize=False).token_ids) == ("", full.token_ids)


def test_streamed_speech_equals_generated_speech(omni):
    sampling = SamplingParams(temperature=1, seed=5, max_tokens=80, ignore_eos=True)
    text, audio = omni.generate("Speak", sampling)
    deltas = list(omni.stream("Speak", sampling))
    assert "".join(delta.text for delta in deltas) == text.text
    assert len(audio.audio)
    assert torch.equal(torch.cat([d.audio for d in deltas if d.audio is not None]), audio.audio)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (
            {"prompt": "<image><image>", "multi_modal_data": {"image": PHOTO}},
            "2 <image> .* 1 image",
        ),
        ({"prompt": "none", "multi_modal_data": {"audio": CLIP}}, "0 <audio> .* 1 audio"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"image": PHOTO}}, "0 image token"),
        ({"prompt_token_ids": [-1]}, "holds -1, outside the vocabulary"),
        ({"prompt": ""}, "the prompt is empty"),
        ("x" * 2000, "context of 1024"),
        (chat("x", mm_processor_kwargs={"sise": 1}), "did you mean 'size'"),
        (chat(media("image", PHOTO), mm_processor_kwargs={"size": {"edge": 9}}), "cannot prepare"),
        (chat(media("image", PHOTO), mm_processor_kwargs={"size": "big"}), "must be like"),
        (chat("Hi", mm_processor_kwargs={"size": {"height": 4097, "width": 9}}), "at most 4096"),
        (chat("x", voice=CLIP), "cannot clone a clip"),
        (chat("x", voice="nobody"), "the voice 'nobody'"),
    ],
)
def test_bad_input_names_its_cause(omni, prompt, message):
    with pytest.raises(InputError, match=f"prompt 1: .*{message}"):
        omni.generate(["fine", prompt], TWENTY)


def test_a_clip_whose_transcript_a_subclass_has_dropped_is_not_passed_over(omni, monkeypatch):
    real = Thinker.prepare

    def prepare(stage, request):
        return real(stage, replace(request, prompt=replace(request.prompt, transcripts={})))

    monkeypatch.setattr(Thinker, "prepare", prepare)
    with pytest.raises(EngineGenerateError, match="got 0 for 1 clip"):
        omni.generate(chat(media("audio", CLIP)))


def test_the_guard_also_hides_tokens_that_are_matched_after_normalising():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([AddedToken("[END]", normalized=True)])
    (control,) = tokenizer.encode("[END]").ids
    protected = TextGuard(tokenizer, []).protect("[END]")
    assert tokenizer.encode("[END]").ids == [control]
    assert tokenizer.encode(protected).tokens == list("[END]")
