"""How closely an image is looked at: fine print, OpenAI's `detail`, and the context's room."""

import itertools

import numpy as np
import pytest
from family_prompts import request
from helpers import build_stage, chat
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from tiny_families import write_family
from transformers import AutoProcessor

from omni_runtime import InputError
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.samples import sample_image
from omni_stages.families.family import Look
from omni_stages.families.fine_print import legible_edge
from omni_stages.minicpmo.thinker.stage import MiniCPMOThinker
from omni_stages.thinker.layout import closest_that_fit
from omni_stages.thinker.stage import Thinker

AUTO = {"do_image_splitting": "auto"}


def page(width, height, type_size, paper="white", ink="black", text="Total 48.17\nPaid 50.00"):
    image = Image.new("RGB", (width, height), paper)
    font = ImageFont.load_default(type_size)
    ImageDraw.Draw(image).text((width // 9, height // 9), text, ink, font)
    return image


def shown(image, detail=None):
    return {"type": "image", "image": image, "detail": detail}


def is_fine(image):
    return legible_edge(np.asarray(image), 512, 2048) > 512


def test_print_is_found_at_any_size_and_shade_and_in_a_poor_photo():
    for size in ((800, 600, 11), (1000, 1400, 17), (3000, 4000, 70), (1900, 30, 14)):
        assert is_fine(page(*size))
        assert is_fine(page(*size, paper="#202124", ink="#9aa0a6"))
    shaded = np.asarray(page(1200, 1600, 22)) * np.linspace(0.5, 1, 1200)[:, None]
    grainy = shaded + np.random.default_rng(0).normal(0, 5, (1600, 1200, 1))
    photo = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
    assert is_fine(photo.rotate(7, Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(0.7)))
    assert is_fine(page(1000, 1400, 17, paper="#eee", ink="#ccc"))
    table = Image.new("RGB", (1600, 900), "white")
    for x, y in itertools.product(range(0, 1600, 64), range(0, 900, 24)):
        ImageDraw.Draw(table).rectangle((x, y, x + 64, y + 24), outline="black")
        ImageDraw.Draw(table).text(
            (x + 9, y + 4), str(x * y % 97), "black", ImageFont.load_default(14)
        )
    assert is_fine(table)
    scene = sample_image().resize((1600, 1200))
    ImageDraw.Draw(scene).text((90, 60), "Gate 48, 17:05", "black", ImageFont.load_default(16))
    assert is_fine(scene)


def test_scenes_textures_headlines_and_small_pictures_have_no_fine_print():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(600, 800, 3), dtype="u1"))
    for image in (
        sample_image().resize((2400, 1800)),
        noise,
        noise.resize((1600, 1200)),
        page(2000, 1500, 300, text="SALE"),
        page(500, 400, 22, text="Total 48.17\n" * 9),
        Image.new("RGB", (1, 9000)),
    ):
        assert not is_fine(image)


def test_a_picture_is_enlarged_only_for_tiny_letters():
    def edge(type_size):
        lines = page(900, 600, type_size, text="Total 48.17 paid 50.00\n" * 9)
        return legible_edge(np.asarray(lines), 512, 2048)

    assert edge(24) == edge(40) == 900
    assert 1200 < edge(11) < 1700


def test_real_photos_have_none_at_any_size(real_media):
    for path in real_media.glob("*.png"):
        photo = Image.open(path).convert("RGB")
        for scale in (1, 2, 5):
            assert not is_fine(photo.resize((scale * photo.width, scale * photo.height)))


@pytest.fixture(scope="module")
def thinker(tiny_vlm):
    """Its tiles have 32 pixels, and its own split is two by two."""
    return build_stage(Thinker, tiny_vlm, mm_processor_kwargs=AUTO)


def tiles(thinker, prompt):
    return len(thinker.prepare(request(prompt)).embeddings)


PRINT, SCENE = page(64, 64, 10, text="48175\n\n90632"), sample_image().resize((64, 64))


@pytest.mark.parametrize(
    ("image", "detail", "options", "is_split"),
    [
        (PRINT, None, {}, True),
        (SCENE, "auto", {}, False),
        (PRINT, "low", {}, False),
        (SCENE, "high", {}, True),
        (PRINT, None, {"do_image_splitting": False}, False),
        (SCENE, None, {"do_image_splitting": True}, True),
        (SCENE, "low", {"do_image_splitting": True}, False),
        (SCENE, "high", {"do_image_splitting": False}, True),
        (SCENE, "high", {"size": {"longest_edge": 32}}, True),
        (PRINT, None, {"size": {}}, True),
        (PRINT, None, {"size": {"longest_edge": 32}}, False),
    ],
)
def test_the_prompt_is_the_processors_own_split_or_not(
    thinker, tiny_vlm, image, detail, options, is_split
):
    ours = thinker.prepare(request(chat(shown(image, detail), mm_processor_kwargs=options)))
    text = "<|im_start|>User:<image><end_of_utterance>\nAssistant:"
    processor = AutoProcessor.from_pretrained(tiny_vlm)
    theirs = processor(text=text, images=[image], do_image_splitting=is_split)
    assert ours.token_ids == theirs["input_ids"][0]


def test_ids_that_were_expanded_either_way_still_fit_their_image(thinker):
    for detail, count in (("low", 1), ("high", 5)):
        ids = thinker.prepare(request(chat(shown(PRINT, detail)))).token_ids
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": PRINT}}
        assert tiles(thinker, prompt) == count


@pytest.mark.parametrize("detail", ["auto", "high"])
def test_fewer_tiles_are_used_where_the_context_is_short(thinker, detail):
    one, split = (
        len(thinker.prepare(request(chat(shown(PRINT, d)))).token_ids) for d in ("low", "high")
    )
    full = 1024 - len(thinker.prepare(request(chat(*[shown(PRINT, "low")] * 3))).token_ids)

    def with_room(room):
        return tiles(thinker, chat(*[shown(PRINT, detail)] * 3, "x" * (full - room)))

    assert [with_room(room) for room in (1, 20 + split - one, 20 + 3 * (split - one))] == [3, 7, 15]
    with pytest.raises(InputError, match="no room for a reply"):
        with_room(0)


def test_room_goes_to_the_cheapest_steps_and_then_to_the_latest_image():
    looks = [Look({}, count) for count in (1, 5, 10, 17)]

    def chosen(room):
        return [look.num_tokens for look in closest_that_fit([looks, looks[:1], looks], room)]

    assert [chosen(room) for room in (0, 7, 12, 27, 35)] == [
        [1, 1, 1],
        [1, 1, 5],
        [5, 1, 5],
        [10, 1, 10],
        [17, 1, 17],
    ]


def test_equal_tiles_are_encoded_once(thinker, monkeypatch):
    calls, encode = [], thinker._family._encode
    monkeypatch.setattr(
        thinker._family, "_encode", lambda *given: calls.append(1) or encode(*given)
    )
    blank = Image.new("RGB", (64, 64), "green")
    assert (tiles(thinker, chat(shown(blank, "high"))), len(calls)) == (5, 1)


@pytest.mark.parametrize("kind", ["llava_onevision", "qwen2_vl", "mllama", "minicpmo"])
def test_low_detail_is_less_for_every_family(kind, tmp_path, tiny_minicpmo, monkeypatch):
    monkeypatch.setattr("omni_stages.families.qwen2_vl._LOW_DETAIL_PIXELS", 32 * 32)
    if kind == "minicpmo":
        thinker = build_stage(MiniCPMOThinker, tiny_minicpmo)
    else:
        thinker = build_stage(Thinker, write_family(kind, tmp_path))

    def seen(detail):
        sequence = thinker.prepare(request(chat(shown(SCENE.resize((700, 700)), detail))))
        spans = sequence.cross_spans[-1:]
        return len(sequence.token_ids) + sum(len(rows) for s in spans for rows in s.visible)

    assert seen("low") < seen("auto") <= seen("high")


def test_openais_form_of_detail_and_a_wrong_one(thinker):
    def part(detail):
        return {"type": "image_url", "image_url": {"url": "a.png", "detail": detail}}

    parsed = parse_prompt(chat(*map(part, ("low", None, "high", "auto", "original"))))
    assert parsed.prompt.image_details() == ["low", "auto", "high", "auto", "high"]
    with pytest.raises(InputError, match="unknown detail 'hihg'; did you mean 'high'"):
        parse_prompt(chat(part("hihg")))
    with pytest.raises(InputError, match="must be true, false or 'auto'"):
        tiles(thinker, chat(shown(SCENE), mm_processor_kwargs={"do_image_splitting": "no"}))
