"""Decoded media stay within one budget for a request, and one for all requests."""

import gc
import random
import re
import struct
import weakref
import zlib
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TOY, wait_until
from media_files import muxed, picture, saved, sound_file, sweep
from PIL import Image
from toy_stages import Writer

from omni_runtime import InputError, Omni
from omni_runtime.coordinator import Ticket
from omni_runtime.coordinator.media_budget import MediaBudget, Share
from omni_runtime.media import Audio, load_audio
from omni_runtime.media.audio import read_audio
from omni_runtime.media.meter import Meter
from omni_runtime.media.settings import AudioReading, MediaReading
from omni_runtime.request.prompt_media import decode_media, decode_voice, estimate_media
from omni_runtime.request.prompts import parse_prompt
from omni_stages.whisper.pieces import next_piece

OVER = r"limit for a request is [\d,]+ \(media_io_kwargs.max_decoded_bytes\)"


def prompt_of(text="", **items):
    return {"prompt": text, "multi_modal_data": items}


def estimate(**items):
    return estimate_media(parse_prompt(prompt_of(**items)), MediaReading(), True)[1]


def stating(form, width, height, mode="RGB", **options):
    """A small file whose header claims a size."""
    data = bytearray(saved(Image.new(mode, (8, 8)), form, **options))
    if form == "PNG":
        data[16:24] = struct.pack(">II", width, height)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    else:
        at = data.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0") + 5
        data[at : at + 4] = struct.pack(">HH", height, width)
    return bytes(data)


def flac_stating(rate, seconds):
    data = bytearray(sound_file(np.zeros((100, 2)), rate, "FLAC"))
    data[21:26] = (data[21] >> 4 << 36 | rate * seconds).to_bytes(5)
    return bytes(data)


def test_headers_alone_refuse_what_is_too_large_and_pass_what_is_ordinary():
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, 99, 22)
    gif = bytearray(saved(Image.new("P", (8, 8)), "GIF"))
    gif[gif.index(b",\0\0") + 5 : gif.index(b",\0\0") + 9] = struct.pack("<2H", 13000, 13000)
    for items in (
        {"image": stating("PNG", 14400, 14400)},
        {"image": stating("PNG", 1, 200_000_000, "1")},
        {"image": stating("JPEG", 14400, 14400, progressive=True)},
        {"image": [stating("PNG", 2800, 2800, "1")] * 30},
        {"image": icon + stating("PNG", 13000, 13000)},
        {"image": bytes(gif)},
        {"video": stating("PNG", 6000, 6000)},
        {"audio": [flac_stating(48000, 7200)] * 2},
        {"audio": [flac_stating(1000, 7200)] * 2},
    ):
        with pytest.raises(InputError, match=OVER):
            estimate(**items)
    assert estimate(image=stating("PNG", 14400, 14400, "1")) < 350e6
    assert estimate(image=stating("PNG", 8688, 5792)) < 300e6
    assert estimate(image=stating("JPEG", 16320, 12240)) < 150e6
    for rate in (48000, 384000):
        assert estimate(audio=flac_stating(rate, 7200)) == pytest.approx(7200 * 16000 * 4, rel=0.01)


def test_a_chat_with_several_of_a_phones_largest_photos(monkeypatch):
    data = saved(Image.fromarray(picture()), "AVIF")
    for size, count in (((8064, 6048), 6), ((5712, 4284), 9)):
        stated = property(lambda image, size=size: size)
        monkeypatch.setattr("PIL.AvifImagePlugin.AvifImageFile.size", stated)
        assert estimate(image=[data] * count) <= 550e6


def test_a_videos_sound_takes_the_room_that_its_picture_decoder_leaves():
    frames, samples = [picture(640, 480)] * 2, np.zeros(16000 * 70, np.float32)
    data = muxed("mp4", frames=frames, samples=samples, rate=16000, audio_codec="flac")
    meter = Meter(14_000_000)
    prompt = decode_media(parse_prompt(prompt_of(video=data)).prompt, MediaReading(), True, meter)
    assert len(prompt.media["video"][0].audio.samples) == len(samples)
    assert estimate(video=data) >= meter.peak


def test_a_clip_that_is_longer_than_it_states_is_stopped_at_the_limit():
    data = bytearray(sound_file(np.zeros(16000 * 600), 16000, "FLAC"))
    data[21:26] = (data[21] >> 4 << 36 | 16000).to_bytes(5)
    assert estimate(audio=bytes(data)) < 2e6
    meter = Meter(5_000_000)
    with pytest.raises(InputError, match=OVER):
        decode_media(parse_prompt(prompt_of(audio=data)).prompt, MediaReading(), meter=meter)
    assert 4.5e6 < meter.peak <= 5e6


def test_frames_are_halved_where_they_would_not_fit():
    data = muxed("mp4", frames=[picture(1280, 720)] * 16, video_codec="mpeg4")
    prompt = parse_prompt(prompt_of(video=data)).prompt
    for limit, height in ((150_000_000, 720), (80_000_000, 360)):
        (video,) = decode_media(prompt, MediaReading(max_decoded_bytes=limit)).media["video"]
        assert video.frames.shape[:2] == (16, height)
    with pytest.raises(InputError, match=OVER):
        decode_media(prompt, MediaReading(max_decoded_bytes=20_000_000))
    photos = [saved(Image.new("RGB", (2000, 1500)), "JPEG")] * 3
    prompt = parse_prompt(prompt_of(video=data, image=photos)).prompt
    (video,) = decode_media(prompt, MediaReading(max_decoded_bytes=130_000_000)).media["video"]
    assert video.frames.shape[:2] == (16, 360)


def test_a_meeting_is_kept_in_half_floats_and_heard_in_whole_ones(monkeypatch):
    monkeypatch.setattr("omni_runtime.media.audio._HALF_FLOATS_ABOVE_S", 5)
    settings, quiet = AudioReading(reduce_above_samples=100_000), sweep(48000, 10) / 1000
    all_speech = SimpleNamespace(probabilities=lambda own: np.ones(-(-len(own) // 512)))
    expected = Audio(quiet, 48000).resampled(16000)
    data = sound_file(np.stack([quiet, 0 * quiet], 1), 48000, "FLAC", "PCM_24")
    for source in (data, data[:21] + (data[21] >> 4 << 36 | 48000).to_bytes(5) + data[26:]):
        clip = read_audio(source, settings)
        assert (clip.sample_rate, clip.samples.dtype) == (16000, np.float16)
        piece, _ = next_piece(clip.samples, 0, all_speech)
        for heard in (piece.samples, clip.resampled(16000)):
            assert heard.dtype == np.float32
            assert np.linalg.norm(heard - expected) < 2e-3 * np.linalg.norm(expected)
    assert load_audio(data).samples.dtype == np.float32


def test_a_long_voice_keeps_the_rate_of_speech():
    settings = MediaReading(audio={"reduce_above_samples": 1000}).audio
    assert decode_voice(sound_file(sweep(48000), 48000), settings, Meter()).sample_rate == 24000


@pytest.mark.parametrize("seed", range(30))
def test_the_budget_is_never_passed_and_no_share_waits_for_a_later_one(seed):
    rng, budget, line = random.Random(seed), MediaBudget(100), []
    for _ in range(300):
        holders = [share for share in line if share.wanted is None]
        if rng.random() < 0.45 or not holders:
            line.append(Share(wanted=rng.choice([0, 5, 20, 60, 100])))
            budget.join(line[-1])
        elif rng.random() < 0.3:
            budget.grow(share := rng.choice(holders), share.held + 15)
        else:
            line.remove(share := rng.choice(holders))
            budget.leave(share)
        budget.grant()
        assert budget.held <= 100
        for place, share in enumerate(line):
            if share.wanted is not None:
                assert share.wanted + sum(later.held for later in line[place + 1 :]) <= 100
        if first := next((share for share in line if share.wanted is not None), None):
            assert first.wanted + budget.held > 100


def test_small_shares_go_on_while_a_large_one_waits_for_an_earlier_one():
    budget = MediaBudget(100, small=10)
    meeting, film, medium, small, late = (Share(wanted=n) for n in (80, 100, 15, 10, 10))
    for share in (meeting, film, medium, small):
        budget.join(share)
    assert budget.grant() == [meeting, small]
    budget.leave(meeting)
    budget.join(late)
    assert budget.grant() == []  # Or a run of small ones could keep the film waiting for ever.
    budget.leave(small)
    assert budget.grant() == [film]


CLIP = sound_file(np.zeros(16000 * 70), 16000, "FLAC")  # Two of these do not fit together.
UNDERSTATED = CLIP[:21] + (CLIP[21] >> 4 << 36 | 16000).to_bytes(5) + CLIP[26:]


@contextmanager
def engine(**keys):
    """Gives the coordinator, and a way to start a request whose deltas gather in `unread`."""
    budget = {"max_decoded_bytes": 15_000_000, "max_total_decoded_bytes": 15_000_000}
    with Omni(deploy_config=TOY, executor="inline", media_io_kwargs=budget, **keys) as omni:

        def start(text, *clips):
            ticket = Ticket(text, 0, lambda own, delta: own.unread.append(delta))
            ticket.unread = []
            parsed = omni.check_prompt(prompt_of(text, audio=list(clips)), 0, ["text"])
            omni._coordinator.submit(ticket, parsed, omni._sampling(None, None))
            return ticket

        yield omni._coordinator, start


def ended(ticket):
    wait_until(lambda: ticket.unread[-1:] == [None])
    return ticket


def test_requests_wait_their_turn_and_hold_up_no_text_refusal_or_abort():
    with engine() as (coordinator, start):
        first = start("forever", CLIP)
        wait_until(lambda: first.unread)
        waiting = [start("forever", CLIP) for _ in range(6)]
        jobs = [coordinator._media._jobs[ticket] for ticket in waiting]
        wait_until(lambda: all(job.wanted for job in jobs))
        assert ended(start("Hello")).error is None
        assert ended(start("Small", sound_file(sweep(16000), 16000))).error is None
        assert re.search(OVER, str(ended(start("Too much", CLIP, CLIP)).error))
        coordinator.abort([waiting[1]])
        assert ended(waiting.pop(1)).unread[0].outputs[0].finish_reason == "abort"
        while waiting:
            assert not any(ticket.unread for ticket in waiting)
            coordinator.abort([first])
            first = waiting.pop(0)
            wait_until(lambda ticket=first: ticket.unread)
            assert len(first.prompt.media["audio"][0].samples) == 16000 * 70
        coordinator.abort([first])
        wait_until(lambda: coordinator._media._budget.held == 0)


def test_clips_that_outgrow_their_headers_together_all_get_their_turn():
    with engine() as (coordinator, start):
        first = start("forever", UNDERSTATED)
        wait_until(lambda: first.unread)
        assert len(first.prompt.media["audio"][0].samples) == 16000 * 70
        others = [start("Hello", UNDERSTATED) for _ in range(8)]
        jobs = [coordinator._media._jobs[ticket] for ticket in others]
        wait_until(lambda: all(job.wanted for job in jobs))
        assert not any(ticket.unread for ticket in others)
        coordinator.abort([first])
        assert [ended(ticket).error for ticket in others] == [None] * 8


def test_a_large_share_is_kept_until_the_stage_has_had_time_to_let_go(monkeypatch):
    monkeypatch.setattr("omni_runtime.coordinator.media_decoder._LARGE_BYTES", 1_000_000)
    monkeypatch.setattr("omni_runtime.coordinator.coordinator._STEPS_PER_TICK", 10**9)
    with engine() as (coordinator, start):
        assert ended(start("Hello", CLIP)).error is None
        second = start("Hello", CLIP)
        wait_until(lambda: coordinator._media._jobs[second].wanted)
        for _ in range(3):
            assert not second.unread
            coordinator.tick()
        assert ended(second).error is None


def test_a_refused_requests_media_do_not_wait_for_the_garbage_collector(monkeypatch):
    clips = []

    def prepare(_writer, request):
        clips.append(weakref.ref(request.prompt.media["audio"][0]))
        raise InputError("the writer refuses")

    monkeypatch.setattr(Writer, "prepare", prepare)
    with engine() as (_, start):
        gc.disable()
        try:
            assert "refuses" in str(ended(start("Hello", CLIP)).error)
            wait_until(lambda: clips[0]() is None, timeout=10)
        finally:
            gc.enable()


def test_a_reply_that_is_not_read_gives_its_media_back_until_it_is():
    with engine(max_unread_bytes=5000) as (coordinator, start):
        stalled = start("a b c d e f g h i j k l", CLIP)
        wait_until(lambda: stalled.is_parked and stalled.prompt is None)
        assert ended(start("Hello", CLIP)).error is None
        text = ""
        while wait_until(lambda: stalled.unread) or (delta := stalled.unread.pop(0)):
            coordinator.on_read(stalled, delta)
            text += delta.text
        assert (text, stalled.error) == ("a b c d e f g h i j k l ", None)
