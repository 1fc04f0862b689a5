"""Media that the thinker holds are neither decoded nor sent again, and no reply differs for it."""

import base64
import io
import os
import threading
import uuid
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import chat, media, request_spans, wait_until
from media_files import muxed, picture, saved, sound_file, sweep
from PIL import Image
from serving import serving
from toy_ears import EARS

from omni_runtime import AsyncOmni, InputError, Omni, SamplingParams
from omni_runtime.coordinator import Ticket, known_files
from omni_runtime.media.meter import Meter
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.samples import sample_audio
from omni_runtime.wire.messages import Lost
from omni_stages.families import idefics3
from omni_stages.thinker.stage import Thinker

SHORT = SamplingParams(max_tokens=3, logprobs=1)
PHOTO, OTHER = picture(), np.ascontiguousarray(picture()[::-1])
BMP, OTHER_BMP = (saved(Image.fromarray(pixels), "BMP") for pixels in (PHOTO, OTHER))
WAV = sound_file(sweep(8000), 8000)
MP4 = muxed("mp4", frames=[PHOTO, OTHER], samples=sweep(48000, 0.2))
NOTHING = {"bytes_decoded": 0, "bytes_sent": 0}


def start(model, **options):
    return Omni(model, executor="inline", output_modalities=["text"], **EARS, **options)


@pytest.fixture(scope="module")
def omni(tiny_vlm, tmp_path_factory):
    with start(tiny_vlm, stage_0_num_replicas=2, log_dir=tmp_path_factory.mktemp("log")) as omni:
        yield omni


@pytest.fixture
def url(tmp_path):
    """Of `tmp_path`."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def thinkers(omni):
    return [worker._threads[0]._stage for _, worker in omni._coordinator.host._workers[:2]]


def forget(omni):
    for thinker in thinkers(omni):
        thinker._intake._cache._kept.clear()


def counted(omni, action):
    before, result = omni.status()["media"], action()
    return result, {key: count - before[key] for key, count in omni.status()["media"].items()}


class Chat:
    def __init__(self, omni):
        self.omni, self.salt = omni, uuid.uuid4().hex

    def ask(self, prompt):
        """The bytes that it cost. Its reply must be a stranger's, for whom nothing is held."""
        generate = partial(self.omni.generate, sampling_params=SHORT, use_tqdm=False)
        (self.last,), cost = counted(
            self.omni, lambda: generate(prompt | {"cache_salt": self.salt})
        )
        (cold,) = generate(prompt | {"cache_salt": uuid.uuid4().hex})
        assert self.last.prompt_token_ids == cold.prompt_token_ids
        own, expected = self.last.outputs[0], cold.outputs[0]
        assert own.token_ids == expected.token_ids
        assert own.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)
        return cost


def turn(number, *parts, **keys):
    later = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    return {"messages": chat(*parts, "What?")["messages"] + later * (number - 1), **keys}


@pytest.mark.parametrize(
    ("kind", "form"),
    [("image", form) for form in ("path", "bytes", "file", "data", "url", "pil", "array")]
    + [(kind, form) for kind in ("audio", "video") for form in ("path", "bytes", "array")],
)
def test_the_tenth_turn_decodes_and_sends_nothing(omni, tmp_path, url, kind, form):
    data = {"image": BMP, "audio": WAV, "video": MP4}[kind]
    (tmp_path / "item").write_bytes(data)
    source = {
        "path": tmp_path / "item",
        "bytes": data,
        "file": io.BytesIO(data),
        "data": data_url(data),
        "url": f"{url}/item",
        "pil": Image.open(io.BytesIO(BMP)),
        "array": {"image": PHOTO, "audio": (sweep(8000), 8000), "video": PHOTO[None]}[kind],
    }[form]
    own, heard = Chat(omni), {"mm_processor_kwargs": {"use_audio_in_video": True}}
    first = own.ask(turn(1, media(kind, source), **heard))
    assert first["bytes_sent"] >= PHOTO.nbytes
    assert first["bytes_decoded"] == (0 if form in ("pil", "array") else first["bytes_sent"])
    assert own.ask(turn(10, media(kind, source), **heard)) == NOTHING


def test_so_it_is_through_the_server_and_for_one_client_only(omni):
    part = {"type": "image_url", "image_url": {"url": data_url(BMP)}}
    same_stages = AsyncOmni.__new__(AsyncOmni)
    vars(same_stages).update(vars(omni))
    with serving(same_stages) as server:
        create = partial(server.client.chat.completions.create, model="omni", max_tokens=2)
        costs = [
            counted(omni, partial(create, **turn(number, part), user=user))[1]
            for number, user in [*((number, "one") for number in range(1, 11)), (10, "another")]
        ]
        assert "omni_media_sent_bytes_total" in server.http.get("/metrics").text
    whole = dict.fromkeys(NOTHING, PHOTO.nbytes)
    assert costs == [whole, *[NOTHING] * 9, whole]


def test_a_model_that_hears_holds_its_clips_too(tiny_minicpmo):
    with start(tiny_minicpmo) as omni:
        own, parts = Chat(omni), (media("audio", WAV), media("image", BMP))
        own.ask(turn(1, *parts))
        assert own.ask(turn(2, *parts)) == NOTHING


def test_only_a_new_item_is_decoded_and_no_print_is_looked_for_again(omni, monkeypatch):
    looked, real = [], idefics3.legible_edge
    monkeypatch.setattr(idefics3, "legible_edge", lambda *args: looked.append(1) or real(*args))
    own, old = Chat(omni), (media("image", BMP), media("video", MP4))
    own.ask(turn(1, *old))
    looked.clear()
    assert own.ask(turn(2, *old, media("audio", WAV))) == dict.fromkeys(NOTHING, 4 * 8000)
    assert len(looked) == 1  # For the stranger.


@pytest.mark.parametrize("form", ["path", "large path", "url", "bytearray", "array", "pil"])
def test_what_was_changed_in_place_is_read_again(omni, tmp_path, url, form, monkeypatch):
    path, data, array, pil = tmp_path / "a", bytearray(BMP), PHOTO.copy(), Image.fromarray(PHOTO)
    path.write_bytes(BMP)
    if form == "large path":
        monkeypatch.setattr(known_files, "_READ_WHOLE_BYTES", 0)
        monkeypatch.setattr(known_files, "_COARSEST_FILE_TIME_S", 0.05)
        wait_until(lambda: known_files.time.time() - path.stat().st_ctime > 0.05)
    source = {"url": f"{url}/a", "bytearray": data, "array": array, "pil": pil}.get(form, path)
    own, prompt, stat = Chat(omni), turn(1, media("image", source)), path.stat()
    own.ask(prompt)
    assert own.ask(prompt) == NOTHING
    path.write_bytes(OTHER_BMP)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    data[:], array[:] = OTHER_BMP, OTHER
    pil.paste(Image.fromarray(OTHER))
    assert own.ask(prompt)["bytes_sent"] == OTHER.nbytes


def test_another_look_at_an_item_or_a_lost_entry_sends_it_again(omni):
    own, photo, video = Chat(omni), media("image", BMP), media("video", MP4)
    close = photo | {"detail": "high"}
    own.ask(turn(1, close, video))
    lengths = [len(own.last.prompt_token_ids)]
    crowded = turn(1, close, video, "x" * (1024 - lengths[0]))
    for prompt in (
        crowded,
        turn(1, photo, mm_processor_kwargs={"do_image_splitting": True}),
        turn(1, photo | {"detail": "low"}),
        turn(1, video, mm_processor_kwargs={"use_audio_in_video": True}),
    ):
        assert own.ask(prompt)["bytes_sent"] >= PHOTO.nbytes
        assert own.ask(prompt) == NOTHING
    forget(omni)
    assert own.ask(crowded)["bytes_sent"] >= PHOTO.nbytes


def test_a_video_that_has_less_room_than_before_is_decoded_for_that_room(tiny_vlm):
    video = media("video", muxed("mp4", frames=[picture(1280, 720)] * 2))
    photos = [media("image", BMP)] * 8
    # The video at full size wants some 31 MB, and a photo counts as a whole tile at least.
    with start(tiny_vlm, media_io_kwargs={"max_decoded_bytes": 36_000_000}) as omni:
        own = Chat(omni)
        assert own.ask(turn(1, video))["bytes_sent"] == 2 * 1280 * 720 * 3
        own.ask(turn(1, photos[0]))
        assert own.ask(turn(2, video, photos[0])) == NOTHING
        assert own.ask(turn(2, video, *photos))["bytes_sent"] == 2 * 640 * 360 * 3
        assert own.ask(turn(3, video, *photos)) == NOTHING


def test_a_request_with_keys_holds_only_its_files_and_what_it_sends(omni):
    own, old = Chat(omni), media("image", BMP)
    own.ask(turn(1, old))
    prompt = turn(2, old, media("image", OTHER_BMP), cache_salt=own.salt, voice=WAV)
    meter = Meter()
    omni._coordinator._reader.read(Ticket("r", 0, print), parse_prompt(prompt), meter)
    two_photos, four_clips = 2 * OTHER.nbytes, 4 * 4 * 8000
    assert meter.kept == len(BMP) + len(OTHER_BMP) + two_photos + four_clips


@pytest.mark.parametrize("form", ["path", "array", "large path"])
def test_a_replay_gets_the_media_as_they_were_or_else_fails(omni, tmp_path, form, monkeypatch):
    path, array = tmp_path / "a", PHOTO.copy()
    path.write_bytes(BMP)
    if form == "large path":
        monkeypatch.setattr(known_files, "_READ_WHOLE_BYTES", 0)
        monkeypatch.setattr(known_files, "_COARSEST_FILE_TIME_S", -1)
    prompt = chat(media("image", array if form == "array" else path), cache_salt=uuid.uuid4().hex)
    sampling = SamplingParams(max_tokens=8, ignore_eos=True)
    (expected,) = omni.generate(prompt, sampling, use_tqdm=False)
    real, steps = Thinker.step, []

    def step(thinker):
        steps.append(1)
        if len(steps) == 4:
            path.write_bytes(OTHER_BMP)
            array[:] = OTHER
            forget(omni)
            omni._coordinator.on_messages([Lost(*omni._coordinator._router.attempts)])
        return real(thinker)

    monkeypatch.setattr(Thinker, "step", step)
    if form == "large path":
        with pytest.raises(InputError, match="files changed while the reply was under way"):
            omni.generate(prompt, sampling, use_tqdm=False)
        return
    (replayed,), cost = counted(omni, lambda: omni.generate(prompt, sampling, use_tqdm=False))
    assert replayed.outputs[0].token_ids == expected.outputs[0].token_ids
    assert cost["bytes_sent"] == PHOTO.nbytes


class Curious(Thinker):
    def prepare(self, request):
        assert all(isinstance(item, np.ndarray) for item in request.prompt.media_items())
        return super().prepare(request)


def test_a_users_own_thinker_always_gets_pixels(tiny_vlm):
    with start(tiny_vlm, stage_0_class=f"{__name__}:Curious") as omni:
        own = Chat(omni)
        assert [own.ask(turn(n, media("image", BMP)))["bytes_sent"] for n in (1, 2)] == [
            PHOTO.nbytes
        ] * 2


def test_a_profile_shows_each_part_of_the_preparation(omni):
    speech = media("audio", sample_audio(0))
    prompt = turn(1, media("image", BMP), speech, media("video", MP4), cache_salt="p")
    omni.start_profile()
    (output,) = omni.generate(prompt, SHORT, use_tqdm=False)
    trace, timeline = omni.stop_profile()
    spans = request_spans(timeline)[output.request_id]
    assert {span["name"] for span in spans["caller"]} >= {
        *("fetch", "decode image", "decode audio", "decode video", "send")
    }
    assert {span["name"] for span in spans[f"thinker[{output.replica_id}]"]} >= {
        *("prepare", "choose detail", "resize image", "resize video"),
        *("wait for encoder", "encode image", "encode video"),
    }
    assert "step" in {span["name"] for span in spans["hearing[0]"]}
    assert b'"aten::conv2d"' in trace.read_bytes()  # Only the picture's encoder has one.
