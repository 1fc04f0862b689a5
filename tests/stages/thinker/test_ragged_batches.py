"""Any media in any batch, for each family of thinkers: each prompt fares as it does alone."""

import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import build_stage, chat, live_counts, media, wait_until
from media_files import muxed, picture, saved, sound_file, sweep
from PIL import Image
from toy_ears import EARS, Ears
from transformers import AutoProcessor

from omni_runtime import InputError, Omni, SamplingParams
from omni_runtime.media import Video
from omni_runtime.request.media_keys import keyed
from omni_runtime.stage import Request, StageContext
from omni_stages.families.family import MediaItem
from omni_stages.families.idefics3 import Idefics3
from omni_stages.families.modules import normalised
from omni_stages.minicpmo.thinker.encoders import Encoders
from omni_stages.thinker.media_cache import MediaCache, key_of
from omni_stages.thinker.stage import Thinker

MARKERS = {
    "vlm": {kind: f"<{kind}>" for kind in ("image", "audio", "video")},
    "minicpmo": {kind: f"(<{kind}>./</{kind}>)" for kind in ("image", "audio", "video")},
}
SHORT = SamplingParams(max_tokens=6)
SIZES = [(1, 1), (3, 3), (1, 700), (900, 2), (64, 48), (37, 91), (500, 420)]


@pytest.fixture(scope="module", params=MARKERS)
def family(request):
    return request.param


def start(request, family, **options):
    model = request.getfixturevalue(f"tiny_{family}")
    return Omni(model, executor="inline", output_modalities=["text"], **EARS, **options)


@pytest.fixture(scope="module")
def omni(request, family):
    with start(request, family, max_num_batched_tokens=40) as omni:
        yield omni


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """One entry for each run of an encoder. A clip's transcript is its length."""
    calls = []

    def count(owner, name, original):
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))

    for owner, name in ((Idefics3, "_encode"), (Encoders, "see"), (Encoders, "hear")):
        count(owner, name, getattr(owner, name))
    count(Ears, "recognise", lambda _, samples, __: [f"{len(samples)} samples"])
    return calls


def noise(seed, width=40, height=30):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def random_item(kind, rng):
    seed = rng.randrange(10**9)
    if kind == "image":
        pixels = noise(seed, *rng.choice(SIZES))
        return saved(Image.fromarray(pixels), rng.choice(["PNG", "JPEG"])) if seed % 2 else pixels
    if kind == "audio":
        rate = rng.choice([8000, 16000, 44100])
        return sound_file(sweep(rate, rng.uniform(0.01, 0.8)), rate)
    size = rng.choice(SIZES[:6])
    return [noise(seed + index, *size) for index in range(rng.randint(1, 3))]


def random_prompt(rng):
    kinds = rng.choices(["image", "image", "audio", "video"], k=rng.randint(0, 3))
    parts = [media(kind, random_item(kind, rng)) for kind in kinds] + ["word " * rng.randint(1, 30)]
    if broken := rng.random() < 0.2:
        parts.append(media(rng.choice(["image", "audio", "video"]), b"junk"))
    rng.shuffle(parts)
    return chat(*parts), broken


@pytest.mark.parametrize("seed", range(2))
def test_each_prompt_of_a_ragged_batch_equals_its_solo_run(request, omni, family, seed):
    rng = random.Random(seed)
    prompts, broken = zip(*(random_prompt(rng) for _ in range(10)), strict=True)
    together = omni.generate(prompts, SHORT, on_error="return")
    assert tuple(item.error is not None for item in together) == broken
    with start(request, family, media_cache_bytes=0) as fresh:
        for prompt, item in zip(prompts, together, strict=True):
            (alone,) = fresh.generate(prompt, SHORT, on_error="return", use_tqdm=False)
            assert item.prompt_token_ids == alone.prompt_token_ids
            assert item.outputs[0].token_ids == alone.outputs[0].token_ids


def test_markers_must_match_the_items_before_any_model_runs(omni, family, runs):
    rng, outcomes = random.Random(0), set()
    for _ in range(40):
        given = {kind: rng.randint(0, 2) for kind in MARKERS[family]}
        marked = {kind: rng.choice([count] * 4 + [0, 1, 3]) for kind, count in given.items()}
        pieces = ["text"] + [MARKERS[family][kind] for kind in marked for _ in range(marked[kind])]
        rng.shuffle(pieces)
        items = {"image": noise(1), "audio": (sweep(8000, 0.3), 8000), "video": noise(2)[None]}
        data = {kind: [items[kind]] * count for kind, count in given.items()}
        runs.clear()
        prompt = {"prompt": "".join(pieces), "multi_modal_data": data}
        (item,) = omni.generate(prompt, SHORT, on_error="return", use_tqdm=False)
        causes = [
            f"{marked[kind]} {marker} marker(s), but {given[kind]} {kind} item(s)"
            for kind, marker in MARKERS[family].items()
            if marked[kind] != given[kind]
        ]
        outcomes.add(bool(causes))
        if causes:
            assert item.error_type == "InputError" and any(cause in item.error for cause in causes)
            assert set(runs) <= {"recognise"}  # A short clip is heard first.
        else:
            assert item.error is None
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("extra", "sampling", "message"),
    [
        (["x" * 50_000], {}, r"the prompt takes 50\d+ tokens"),
        (["x" * 3_000_000], {}, "characters, far too many"),
        (
            [media("video", noise(3)[None].repeat(700, 0)[:, :1, :1])],
            {},
            "up to video 0, the media take",
        ),
        ([media("image", noise(3))] * 256, {}, "257 image item.*limit_mm_per_prompt allows 256"),
        ([media("audio", np.float32([0, np.inf]))], {}, "audio 1: it holds NaN"),
        ([], {"stop_token_ids": [9999]}, "stop_token_ids holds 9999"),
    ],
    ids=lambda value: "",
)
def test_other_checks_come_before_any_model_runs(omni, runs, extra, sampling, message):
    prompt = chat(media("image", noise(99)), media("audio", (sweep(8000, 0.77), 8000)), *extra)
    with pytest.raises(InputError, match=f"prompt 0: .*{message}"):
        omni.generate(prompt, SamplingParams(**sampling))
    assert set(runs) <= {"recognise"}  # A short clip is heard first.


def test_a_long_clip_is_not_heard_out_for_a_prompt_that_is_refused(tiny_vlm):
    options = {"executor": "inline", "output_modalities": ["text"], "hearing_step_seconds": 0.05}
    with Omni(tiny_vlm, **EARS, **options) as omni:
        with pytest.raises(InputError, match=r"^prompt 0: the prompt takes 50\d+ tokens"):
            omni.generate(chat(media("audio", np.ones(600 * 16000, np.float32)), "x" * 50_000))
        assert omni.status()["hearing"]["replicas"][0]["requests"] == 0


def test_limits_are_deploy_keys_and_errors_name_the_file(tiny_vlm, tmp_path):
    limits = {"limit_mm_per_prompt": {"audio": 0}, "media_io_kwargs": {"image": {"max_pixels": 99}}}
    Image.fromarray(noise(0)).save(tmp_path / "big.png")
    prompts = [chat(media("audio", sweep(8000))), chat(media("image", tmp_path / "big.png")), "Hi"]
    with Omni(tiny_vlm, executor="inline", output_modalities=["text"], **limits) as omni:
        errors = [item.error for item in omni.generate(prompts, SHORT, on_error="return")]
    assert errors[0] == "prompt 0: it has 1 audio item(s), and limit_mm_per_prompt allows 0"
    assert errors[1].startswith("prompt 1: image 0 (big.png): it has 1,200 pixels")
    assert errors[2] is None


def test_a_repeated_item_is_encoded_once(omni, family, runs):
    image, clip = noise(7, 600, 500), (sweep(8000, 0.9), 8000)
    as_file = saved(Image.fromarray(image), "PNG")
    omni.generate(
        [chat(media("image", form), "?" * n) for n in range(4) for form in (image, as_file)], SHORT
    )
    once = len(runs)
    assert once == {"vlm": 1, "minicpmo": 3}[family]
    omni.generate(
        [chat(media("image", noise(100 + n)), media("audio", clip)) for n in range(5)], SHORT
    )
    assert len(runs) == once + 5 + 1
    other = {"vlm": {"do_image_splitting": True}, "minicpmo": {"max_slice_nums": 1}}[family]
    omni.generate(chat(media("image", image), mm_processor_kwargs=other), SHORT)
    assert len(runs) > once + 6


def test_a_videos_sound_is_heard_on_request(request, omni, family, runs):
    swelling = sweep(48000, 3) * np.linspace(0, 1, 3 * 48000, dtype=np.float32)
    video = muxed("mp4", frames=[picture()] * 30, samples=swelling)
    heard = {"mm_processor_kwargs": {"use_audio_in_video": True}}
    verbatim = {"prompt": MARKERS[family]["video"], "multi_modal_data": {"video": video}}
    asked = chat(media("video", video), "Well?")
    silent, *hearing = omni.generate([asked, asked | heard, verbatim | heard], SHORT)
    with start(request, family, **heard) as by_default:
        assert by_default.generate(asked, SHORT)[0].prompt_token_ids == hearing[0].prompt_token_ids
        tokenizer = by_default._coordinator.host._workers[0][1]._threads[0]._stage._family.tokenizer
    sign = {"vlm": ' samples"', "minicpmo": "</image><|audio_start|><unk>"}[family]
    counts = [
        tokenizer.decode(item.prompt_token_ids, False).count(sign) for item in (silent, *hearing)
    ]
    assert counts == {"vlm": [0, 1, 1], "minicpmo": [0, 3, 3]}[family]


def test_a_long_encoding_shares_the_thinker_and_stops_on_abort(tiny_vlm, monkeypatch):
    allowed, encoded, original = threading.Semaphore(0), [], Idefics3._encode

    def gated(family, processor, tile):
        encoded.append(int(tile.max()))
        allowed.acquire(timeout=60)
        return original(family, processor, tile)

    monkeypatch.setattr(Idefics3, "_encode", gated)
    video = np.stack([np.full((8, 8, 3), shade, np.uint8) for shade in range(10, 30)])
    image = np.full((8, 8, 3), 99, np.uint8)
    with (
        Omni(tiny_vlm, executor="inline", output_modalities=["text"]) as omni,
        ThreadPoolExecutor() as pool,
    ):
        cache = omni._coordinator.host._workers[0][1]._threads[0]._stage._intake._cache
        long = pool.submit(omni.generate, chat(media("video", video)), SHORT)
        wait_until(lambda: encoded)
        (long_id,) = (ticket.request_id for ticket in omni._coordinator._admitted)
        assert omni.generate("Text goes on", SHORT)[0].finished
        short = pool.submit(omni.generate, chat(media("image", image)), SHORT)
        wait_until(lambda: len(cache._encoding._queue) == 2)
        allowed.release(2)
        assert short.result()[0].finished
        wait_until(lambda: len(encoded) == 3)
        omni.abort(long_id)
        assert long.result()[0].outputs[0].finish_reason == "abort"
        wait_until(lambda: live_counts(omni.status()) == [0])
        allowed.release(50)
        wait_until(lambda: not cache._encoding._queue)
    assert encoded == [10, 99, 11]


def test_the_cache_is_bounded_and_forgets_a_failure():
    cache, made = MediaCache(3 * 5200, StageContext()), []

    def use(key, piece=lambda: torch.zeros(1000)):
        entry = cache.prepare(key, lambda: made.append(key) or MediaItem("", 1, [piece]))
        return weakref.ref(cache.encode(entry, Request("r", SHORT), "image")[0])

    first = use(b"a")
    for key in (b"b", b"c", b"a", b"d", b"a", b"b"):
        use(key)
    assert made == [b"a", b"b", b"c", b"d", b"b"]
    for key in (b"e", b"f", b"g"):
        use(key)
    assert first() is None
    with pytest.raises(ZeroDivisionError):
        use(b"h", lambda: 1 / 0)
    assert use(b"h")() is not None


def test_keys_tell_shapes_times_and_settings_apart():
    frames = np.zeros((2, 4, 6, 3), np.uint8)
    contents = [
        frames[0],
        frames[0].reshape(6, 4, 3),
        Video(frames, [0, 1], 2),
        Video(frames, [0, 2], 3),
    ]
    items = [keyed(content, "") for content in contents]
    keys = [key_of(item, options) for item in items for options in ({}, {"size": 1})]
    assert len(set(keys)) == 8


@pytest.mark.parametrize("splitting", [False, True])
def test_pixels_equal_the_processors_and_wait_in_eight_bits(tiny_vlm, splitting):
    family, theirs = build_stage(Thinker, tiny_vlm)._family, AutoProcessor.from_pretrained(tiny_vlm)
    for size in SIZES[4:]:
        pixels, options = noise(0, *size), {"do_image_splitting": splitting}
        pieces = [p.__wrapped__ for p in family.prepare_item("image", pixels, options).pending]
        assert {piece.args[1].dtype for piece in pieces} == {torch.uint8}
        expected = theirs.image_processor(
            [[Image.fromarray(pixels)]], return_tensors="pt", **options
        )
        assert torch.equal(
            torch.stack([normalised(*p.args) for p in pieces]), expected["pixel_values"][0]
        )
