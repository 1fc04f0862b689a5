"""MiniCPM-o's thinker: its prompts, its text against transformers' Qwen3, and its hand-over."""

import numpy as np
import pytest
import torch
import transformers
from helpers import build_stage, chat, media, run_stage, tokens_of, write_video
from safetensors.torch import load_file
from tiny_minicpmo import CONFIG, hum

from omni_runtime import ConfigError, InputError, SamplingParams
from omni_runtime.media import load_video
from omni_runtime.media.settings import MediaReading
from omni_runtime.request.prompt_media import decode_media
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.samples import sample_image, sample_video
from omni_runtime.stage import Request
from omni_stages.minicpmo.config import ImageConfig
from omni_stages.minicpmo.script import CUT_OFF, END
from omni_stages.minicpmo.thinker.slicing import plan_slicing
from omni_stages.minicpmo.thinker.stage import MiniCPMOThinker
from omni_stages.minicpmo.thinker.vision import position_buckets

ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
BOS, EOS, DONE = "<|tts_bos|>", "<|tts_eos|>", "<|im_end|>"


@pytest.fixture(scope="module")
def thinker(tiny_minicpmo):
    return build_stage(MiniCPMOThinker, tiny_minicpmo, max_num_batched_tokens=50)


@pytest.fixture(scope="module")
def tokenizer(thinker):
    return thinker._family.tokenizer


@pytest.fixture(scope="module")
def qwen3(tiny_minicpmo):
    sizes = {key: value for key, value in CONFIG.items() if not key.endswith(("config", "type"))}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))
    shard = load_file(tiny_minicpmo / "model-0.safetensors")
    model.load_state_dict({k[4:]: v for k, v in shard.items() if k.startswith("llm.")})
    return model.eval().requires_grad_(False)


def request(prompt, spoken=True, **sampling):
    decoded = decode_media(parse_prompt(prompt).prompt, MediaReading())
    return Request("r", SamplingParams(temperature=0, **sampling), decoded, has_consumer=spoken)


def test_tokens_and_hidden_states_equal_transformers(thinker, qwen3):
    parts = [media("image", sample_image()), media("audio", hum(1.3, 200)), "What is it?"]
    asking = request(chat(*parts, media("video", sample_video(2))), max_tokens=12)
    prepared, chunks = thinker.prepare(asking), run_stage(thinker, asking)
    reply, start = tokens_of(chunks), len(prepared.token_ids)
    rows = qwen3.model.embed_tokens(torch.tensor(prepared.token_ids + reply))
    for position, encoded in prepared.embeddings:
        rows[position : position + len(encoded)] = encoded
    hidden = qwen3.model(inputs_embeds=rows[None])[0][0]
    assert [len(encoded) for _, encoded in prepared.embeddings] == [64, 13, 64, 64]
    assert reply == qwen3.lm_head(hidden[start - 1 : -1]).argmax(1).tolist()
    handed = torch.cat([chunk.tensors["hidden"] for chunk in chunks if chunk.tensors])
    torch.testing.assert_close(handed, hidden[start:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "reply", "options", "text", "spoken", "ending"),
    [
        (ASKED + BOS, f"Yes.{EOS}{DONE}", {}, "Yes.", "Yes.", END),
        (ASKED + BOS, f"Yes.{DONE}", {}, "Yes.", "Yes.", END),
        (ASKED + BOS, f"Yes.{EOS}No{EOS}{DONE}", {}, "Yes.", "Yes.", END),
        (ASKED + BOS, "Yes, and", {"max_tokens": 4}, "Yes,", "Yes,", CUT_OFF),
        (ASKED + BOS, "Yes", {"max_tokens": 1}, "Y", "Y", CUT_OFF),
        (ASKED + BOS, f"Yes{EOS}", {"max_tokens": 4}, "Yes", "Yes", END),
        (ASKED + BOS, "A Use", {"max_tokens": 4, "stop": "User:"}, "A Us", "A Us", CUT_OFF),
        (ASKED, "Yes, and", {"max_tokens": 4}, "Yes,", "Yes,", CUT_OFF),
        (ASKED + BOS, f"{EOS}{DONE}", {}, "", "", None),
        (ASKED + BOS, f"Um{BOS}Yes{EOS}{DONE}", {}, "UmYes", "Yes", END),
        (ASKED + BOS, "Us User: x", {"stop": "User:"}, "Us ", "Us ", END),
        (ASKED + BOS, f"Use{EOS}{DONE}", {"stop": "User:"}, "Use", "Use", END),
        (ASKED + BOS, f"Yes{EOS}{DONE}", {"detokenize": False}, "", "Yes", END),
        (
            ASKED + BOS,
            f"A{EOS}BC",
            {"ignore_eos": True, "max_tokens": 4},
            "ABC",
            f"A{EOS}BC",
            CUT_OFF,
        ),
        (ASKED, f"Yes.{DONE}", {}, "Yes.", "Yes.", END),
        (ASKED, f"Let me think.{BOS}Yes{EOS}{DONE}", {}, "Let me think.Yes", "Yes", END),
        (f"{ASKED}{BOS}Old.{EOS}{DONE}\n{ASKED}", f"New{DONE}", {}, "New", "New", END),
        (f"{ASKED}{BOS}Read this.{EOS}", DONE, {}, "", "Read this.", END),
        (f"{ASKED}{BOS}It is", f" so{EOS}{DONE}", {}, " so", "It is so", END),
    ],
)
def test_what_is_shown_and_what_is_spoken(
    thinker, tokenizer, qwen3, monkeypatch, prompt, reply, options, text, spoken, ending
):
    forced = iter(tokenizer.encode(reply).ids)
    draw = "omni_runtime.engine.runner.sample"
    monkeypatch.setattr(draw, lambda *_: torch.tensor([next(forced)]))
    chunks = run_stage(thinker, request({"prompt": prompt}, **options))
    assert "".join(chunk.text for chunk in chunks) == text
    tokens = []
    for tensors in (chunk.tensors for chunk in chunks):
        if "restart" in tensors:
            tokens = []
        if "hidden" in tensors:
            tokens += zip(tensors["token_ids"], tensors["hidden"], tensors["pauses"], strict=True)
    assert tokenizer.decode([token for token, _, _ in tokens], False) == spoken
    if tokens:
        ids, hidden, pauses = map(list, zip(*tokens, strict=True))
        assert [pause for pause in pauses if pause >= END] == [ending] == pauses[-1:]
        everything = chunks[0].prompt_token_ids + tokens_of(chunks)
        start = max(i for i in range(len(everything)) if everything[i : i + len(ids)] == ids)
        expected = qwen3.model(torch.tensor([everything]))[0][0, start : start + len(ids)]
        torch.testing.assert_close(torch.stack(hidden), expected, atol=1e-4, rtol=0)


def test_min_tokens_keeps_the_text_from_ending(thinker, tokenizer):
    closer, letter = tokenizer.token_to_id(EOS), tokenizer.token_to_id("a")
    options = {"min_tokens": 5, "max_tokens": 8, "logit_bias": {closer: 99, letter: 50}}
    chunks = run_stage(thinker, request({"prompt": ASKED + BOS}, **options))
    assert "".join(chunk.text for chunk in chunks) == "aaaaa"


def test_a_bad_default_option_is_a_config_error(tiny_minicpmo):
    with pytest.raises(ConfigError, match="unknown key 'max_slices'"):
        build_stage(MiniCPMOThinker, tiny_minicpmo, mm_processor_kwargs={"max_slices": 2})


def test_a_reply_that_nobody_speaks_hands_nothing_over(thinker):
    chunks = run_stage(thinker, request({"prompt": ASKED + BOS}, spoken=False, max_tokens=5))
    assert [chunk.tensors for chunk in chunks] == [{}] * 5


@pytest.mark.parametrize(
    ("part", "spoken", "options", "ending"),
    [
        ("x", True, {}, f"<think>\n\n</think>\n\n{BOS}"),
        ("x", False, {}, "<think>\n\n</think>\n\n"),
        (media("audio", hum(0.05, 100)), False, {"enable_thinking": True}, BOS),
        ("x", True, {"use_tts": False, "enable_thinking": True}, ""),
    ],
)
def test_the_chat_template(thinker, tokenizer, part, spoken, options, ending):
    sequence = thinker.prepare(request(chat(part, "y", mm_processor_kwargs=options), spoken))
    first = "x" if part == "x" else "<|audio_start|><|audio_end|>"
    expected = f"<|im_start|>user\n{first}\ny<|im_end|>\n<|im_start|>assistant\n{ending}"
    assert sequence.token_ids == tokenizer.encode(expected).ids


def test_typed_markers_and_control_tokens_take_no_rows(thinker, tokenizer):
    typed = f"(<image>./</image>) <image><unk></image> {BOS}{DONE}"
    ids = thinker.prepare(request(chat(typed), spoken=False)).token_ids
    assert typed in tokenizer.decode(ids)  # Which skips control tokens.
    verbatim = {"prompt": "<image><unk></image>(<image>./</image>)"}
    verbatim |= {"multi_modal_data": {"image": sample_image()}}
    ((position, _),) = thinker.prepare(request(verbatim)).embeddings
    assert position == 3 + 4


def test_image_options(thinker, tokenizer):
    def spelled(**options):
        image = media("image", sample_image().resize((900, 800)))
        sequence = thinker.prepare(request(chat(image, mm_processor_kwargs=options)))
        text = tokenizer.decode(sequence.token_ids, False).replace("<unk>" * 64, "U")
        assert len(sequence.embeddings) == text.count("U")
        return text.removeprefix("<|im_start|>user\n").partition(DONE)[0]

    row = "<slice>U</slice>" * 2
    assert spelled() == f"<image_id>0</image_id><image>U</image>{row}\n{row}"
    assert spelled(max_slice_nums=1, use_image_id=False) == "<image>U</image>"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt": "(<audio>./</audio>)"}, r"1 \(<audio>./</audio>\) marker\(s\), but 0 audio"),
        ({"prompt_token_ids": [5], "multi_modal_data": {"image": sample_image()}}, "spells 0"),
        ({"prompt_token_ids": [-5], "multi_modal_data": {"image": sample_image()}}, "holds -5"),
        (chat("x", mm_processor_kwargs={"max_slices": 2}), "did you mean 'max_slice_nums'"),
        (chat("x", mm_processor_kwargs={"max_slice_nums": 0}), "max_slice_nums: input should be"),
    ],
)
def test_bad_prompts(thinker, prompt, message):
    with pytest.raises(InputError, match=message):
        thinker.prepare(request(prompt))


def test_position_buckets_round_as_in_training():
    lower = {
        n: (70 * torch.arange(n) // n - position_buckets(n, 70)).nonzero() for n in range(1, 71)
    }
    assert {n: places.flatten().tolist() for n, places in lower.items() if len(places)} == {
        25: [5, 10, 15, 20],
        49: [7, 14, 35, 42],
        50: [5, 10, 15, 20, 30, 40],
        55: [11, 22, 33, 44],
        58: [29],
    }


@pytest.mark.parametrize("size", [(1, 60000), (60000, 1), (1, 1), (3, 900_000), (900_000, 3)])
def test_any_shape_gives_views_of_about_a_thousand_patches(size):
    views = list(plan_slicing(*size, 9, ImageConfig()).views(np.zeros((*size[::-1], 3), np.uint8)))
    assert all(1 <= view.size // (3 * 14 * 14) <= 1600 for view in views)


def test_a_video_file_gives_a_frame_a_second_up_to_a_limit(tmp_path):
    path = write_video(tmp_path / "v.mp4", sample_video(50), fps=10)
    assert len(load_video(path, 64, fps=1).frames) == 5
    assert len(load_video(path, 3, fps=1).frames) == 3
