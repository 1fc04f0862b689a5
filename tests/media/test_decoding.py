import base64
import functools
import http.server
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
from helpers import chat, media, write_video
from PIL import Image

from omni_runtime import InputError
from omni_runtime.media import load_audio, load_image, load_video
from omni_runtime.media.image import read_image
from omni_runtime.media.settings import ImageReading, MediaReading
from omni_runtime.media.sources import decode_base64
from omni_runtime.request.prompt_media import decode_media
from omni_runtime.request.prompts import parse_prompt

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TONE = (0.5 * np.sin(np.arange(4000) / 9)).astype(np.float32)


def encoded(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "PNG", **options)
    return buffer.getvalue()


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_source_of_an_image_gives_its_pixels(tmp_path, server):
    data, path = encoded(Image.fromarray(PIXELS)), tmp_path / "named wröng.jpg"
    path.write_bytes(data)
    for source in (
        path,
        str(path),
        path.as_uri(),
        data,
        *[io.BytesIO(data)] * 2,
        f"data:image/png;base64,{base64.b64encode(data).decode()}",
        f"{server}/{path.name}",
        Image.fromarray(PIXELS),
        PIXELS,
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
    ):
        np.testing.assert_array_equal(load_image(source), PIXELS)
    with pytest.raises(InputError, match=r"cannot fetch .*404"):
        load_image(f"{server}/absent.png")


@pytest.mark.parametrize("length", [1, 2, 3, 98_303, 98_304, 200_002])
def test_base64_may_be_url_safe_and_lack_its_padding(length):
    data = np.random.default_rng(length).bytes(length)
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        text = encode(data).decode()
        assert decode_base64(text) == decode_base64(text.rstrip("=\n")) == data
    with pytest.raises(InputError, match="not valid base64"):
        decode_base64("AAAA" * length + "A")


def test_the_byte_limit_holds_for_every_source(tmp_path, server):
    data, small = encoded(Image.fromarray(PIXELS)), ImageReading(max_bytes=100)
    (tmp_path / "a.png").write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(data,), daemon=True).start()
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    for source in (
        tmp_path / "a.png",
        tmp_path / "pipe",
        data,
        io.BytesIO(data),
        url,
        f"{server}/a.png",
    ):
        with pytest.raises(InputError, match=r"limit is 100 \(media_io_kwargs.image.max_bytes\)"):
            read_image(source, small)
    with (tmp_path / "huge.png").open("wb") as sparse:
        sparse.truncate(10**11)
    for source in (tmp_path / "huge.png", f"{server}/huge.png"):
        with pytest.raises(InputError, match="100,000,000,000 bytes"):
            load_image(source)


def test_a_download_that_breaks_off_is_refused(tmp_path, server, monkeypatch):
    soundfile.write(tmp_path / "a.mp3", TONE, 16000)
    handler = http.server.SimpleHTTPRequestHandler
    monkeypatch.setattr(handler, "copyfile", lambda _, source, sink: sink.write(source.read(900)))
    with pytest.raises(InputError, match=r"cannot fetch .*received 900 bytes, expected"):
        load_audio(f"{server}/a.mp3")


def test_floats_that_overshoot_a_little_are_still_from_0_to_1():
    assert load_image(np.array([[-0.01, 0.2, 1.02]]))[0, :, 0].tolist() == [0, 51, 255]


def test_a_lazy_pil_image_can_be_shared_but_not_closed(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as lazy, ThreadPoolExecutor(4) as pool:
        assert all((image == pixels).all() for image in pool.map(load_image, [lazy] * 4))
    with Image.open(tmp_path / "a.png") as closed:
        pass
    with pytest.raises(InputError, match="closed before it was loaded"):
        load_image(closed)


def test_every_source_of_audio_gives_its_samples(tmp_path):
    stereo = np.stack([TONE, TONE], 1)
    soundfile.write(tmp_path / "a.flac", stereo, 16000)
    soundfile.write(tmp_path / "a.wav", TONE, 16000)
    for source in (
        tmp_path / "a.flac",
        (tmp_path / "a.wav").read_bytes(),
        TONE,
        (stereo, 16000),
        (torch.tensor(stereo.T), 16000.0),
        ((TONE * 32768).astype(np.int16), 16000),
    ):
        audio = load_audio(source)
        assert (audio.sample_rate, audio.samples.dtype) == (16000, np.float32)
        np.testing.assert_allclose(audio.samples, TONE, atol=1e-4)


def test_a_video_gives_evenly_spaced_frames_with_their_times(tmp_path):
    frames = [np.full((32, 48, 3), 10 * index, np.uint8) for index in range(21)]
    path = write_video(tmp_path / "a.mp4", frames, fps=10)
    video = load_video(path, num_frames=3)
    assert video.frames.shape == (3, 32, 48, 3)
    assert video.frames.mean((1, 2, 3)) == pytest.approx([0, 100, 200], abs=4)
    assert [*video.timestamps, video.duration] == pytest.approx([0, 1, 2, 2.1])
    assert len(load_video(path.read_bytes(), num_frames=99).frames) == 21


def test_openai_parts_are_read():
    sound = io.BytesIO()
    soundfile.write(sound, TONE, 8000, format="WAV")
    url = f"data:image/png;base64,{base64.b64encode(encoded(Image.fromarray(PIXELS))).decode()}"
    audio = {"data": base64.b64encode(sound.getvalue()).decode(), "format": "wav"}
    given = chat(media("image_url", {"url": url}), "Hi", media("input_audio", audio))
    prompt = decode_media(parse_prompt(given).prompt, MediaReading())
    assert [part["type"] for part in prompt.messages[0]["content"]] == ["image", "text", "audio"]
    np.testing.assert_array_equal(prompt.media["image"][0], PIXELS)
    assert prompt.media["audio"][0].sample_rate == 8000


@pytest.mark.parametrize(
    ("kind", "value", "count"),
    [
        ("image", [PIXELS, PIXELS], 2),
        ("audio", (TONE, 16000), 1),
        ("audio", [(TONE, 16000), (TONE, 8000)], 2),
        ("audio", TONE.tolist(), 1),
        ("video", [PIXELS, PIXELS], 1),
        ("video", [Image.fromarray(PIXELS)] * 2, 1),
        ("video", (PIXELS[None], {"fps": 2}), 1),
        ("video", [PIXELS[None], [PIXELS]], 2),
    ],
)
def test_one_item_is_told_from_several(kind, value, count):
    parsed = parse_prompt({"prompt": "", "multi_modal_data": {kind: value}})
    assert len(decode_media(parsed.prompt, MediaReading()).media[kind]) == count


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (7, "a string or a dict, not int"),
        ({}, "exactly one of"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "exactly one of"),
        ({"prompt_token_ids": [1.5]}, "list of integers"),
        ("\ud800", "not valid Unicode"),
        ({"prompt": "a", "modalities": ["adio"]}, "did you mean 'audio'"),
        ({"prompt": "a", "multi_modal_data": {"images": []}}, "did you mean 'image'"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "message 0: .*did you mean 'user'"),
        (chat({"type": "image"}), "needs the key 'image'"),
        (chat(media("input_audio", {"data": "%%"})), "not valid base64"),
        (
            chat(media("image", PIXELS), media("image", "absent.png")),
            "image 1: cannot open 'absent",
        ),
        (chat(media("image", encoded(Image.fromarray(PIXELS))[:80])), "image 0: cannot decode"),
        (chat(media("image", np.zeros((5, 5, 5)))), r"shape \(5, 5, 5\)"),
        (chat(media("image", {})), "not dict"),
        (chat(media("audio", b"junk")), "audio 0: cannot decode"),
        (chat(media("audio", np.array([0, np.nan]))), "NaN"),
        (chat(media("audio", np.zeros(0))), "empty"),
        (chat(media("audio", (TONE, 0))), "sample rate"),
        (chat(media("video", b"")), "video 0: the file is empty"),
        (chat(media("video", [PIXELS, PIXELS[1:]])), "differ in size"),
    ],
)
def test_bad_prompts_name_their_cause(prompt, message):
    with pytest.raises(InputError, match=message):
        decode_media(parse_prompt(prompt).prompt, MediaReading())
