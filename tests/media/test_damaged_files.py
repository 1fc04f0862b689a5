"""A file that lost words or scenes is refused. One that only looks odd is read."""

import io
import re

import av
import numpy as np
import pytest
from media_files import muxed, picture, sound_file, sweep

from omni_runtime import InputError
from omni_runtime.media import load_audio, load_video

RATE = 48000
# The noise keeps the bytes of a second even, so that a place in a file is a place in time.
CLEAN = sweep(RATE, 6) + np.random.default_rng(0).normal(0, 0.01, 6 * RATE).astype(np.float32)
FRAMES = np.random.default_rng(0).integers(0, 256, (60, 32, 48, 3), np.uint8)
IN_FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "1000000"}
SOUNDS = {
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "mp3 with no Xing header": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "adts": ("adts", "aac", {}),
    "ac3": ("ac3", "ac3", {}),
    "m4a": ("ipod", "aac", {}),
    "fragments": ("mp4", "aac", IN_FRAGMENTS),
    "ogg": ("ogg", "libopus", {"page_duration": "200000"}),
    "webm": ("webm", "libopus", {"cluster_time_limit": "500"}),
    "live webm": ("webm", "libopus", {"live": "1"}),
    "transport stream": ("mpegts", "aac", {}),
    "wma": ("asf", "wmav2", {}),
}


def sound(name, samples=CLEAN):
    form, codec, options = SOUNDS[name]
    return muxed(form, samples=samples, audio_codec=codec, muxer_options=options)


def spoilt(data, start, share, fill=bytes):
    start, count = int(start * len(data)), int(share * len(data))
    return data[:start] + fill(count) + data[start + count :]


def time_named(load, data):
    with pytest.raises(InputError, match="damaged") as error:
        load(data)
    return float(re.search(r"at ([\d.]+) s", str(error.value))[1])


@pytest.mark.parametrize("name", SOUNDS)
def test_a_hole_in_a_sound_is_an_error_that_names_the_time(name):
    data = sound(name)
    assert len(load_audio(data).samples) / RATE == pytest.approx(6, abs=0.06)
    for fill in (bytes, np.random.default_rng(1).bytes):
        assert time_named(load_audio, spoilt(data, 0.36, 0.3, fill)) == pytest.approx(2.1, abs=0.5)


@pytest.mark.parametrize("name", ["mp3", "mp3 with no Xing header", "adts", "ac3", "m4a"])
def test_a_short_dropout_keeps_its_place_as_silence(name):
    data = sound(name)
    whole, heard = load_audio(data).samples, load_audio(spoilt(data, 0.5, 0.02)).samples
    assert len(heard) / RATE == pytest.approx(len(whole) / RATE, abs=0.025)
    assert 0.08 < np.count_nonzero(heard[2 * RATE : 4 * RATE] == 0) / RATE < 0.2
    np.testing.assert_array_equal(heard[: 2 * RATE], whole[: 2 * RATE])
    np.testing.assert_allclose(heard[4 * RATE : 5 * RATE], whole[4 * RATE : 5 * RATE], atol=0.03)


def test_short_dropouts_count_together_only_if_they_are_close():
    close = far = sound("m4a", np.tile(CLEAN, 4))
    for number in range(5):
        close = spoilt(close, 0.5 + number / 100, 0.005)
        far = spoilt(far, 0.1 + number / 6, 0.005)
    assert time_named(load_audio, close) == pytest.approx(12, abs=0.5)
    assert len(load_audio(far).samples) == 24 * RATE


def with_a_pause(data, form, options, at=3, seconds=4):
    output = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(output, "w", form, options) as copy:
        track = copy.add_stream_from_template(source.streams[0])
        for packet in (packet for packet in source.demux() if packet.size):
            if packet.pts * packet.time_base >= at:
                packet.pts = packet.dts = packet.pts + int(seconds / packet.time_base)
            packet.stream = track
            copy.mux(packet)
    return output.getvalue()


@pytest.mark.parametrize("name", ["webm", "live webm", "fragments", "transport stream"])
def test_a_paused_recording_is_silent_for_as_long(name):
    form, _, options = SOUNDS[name]
    data = sound(name)
    paused = with_a_pause(data, form, options)
    whole, heard = load_audio(data).samples, load_audio(paused).samples
    assert (len(heard) - len(whole)) / RATE == pytest.approx(4, abs=0.01)
    assert not heard[int(3.2 * RATE) : 5 * RATE].any()
    np.testing.assert_allclose(heard[-RATE:], whole[-RATE:], atol=1e-3)


def test_a_jump_of_a_broadcasts_clock_is_no_pause():
    data = with_a_pause(sound("transport stream"), "mpegts", {}, seconds=9000)
    assert len(load_audio(data).samples) / RATE == pytest.approx(6, abs=0.06)


def test_a_cover_between_joined_mp3s_is_no_hole():
    cover = np.random.default_rng(0).bytes(2**16)
    tag = b"ID3\3\0\0\0\4\0\0" + cover
    heard = load_audio(sound("mp3") + tag + sound("mp3 with no Xing header"))
    assert len(heard.samples) / RATE == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize("share", [0.45, 0.6, 0.75, 0.9])
def test_a_stopped_recorder_gives_what_it_recorded(share):
    data = sound("fragments")
    heard = load_audio(data[: int(share * len(data))]).samples
    assert len(heard) / RATE == pytest.approx(6 * share, abs=0.2)
    np.testing.assert_array_equal(heard, load_audio(data).samples[: len(heard)])

    data = muxed("mp4", frames=FRAMES, samples=CLEAN, live=True, muxer_options=IN_FRAGMENTS)
    video = load_video(data[: int(share * len(data))], 60, with_audio=True)
    assert len(video.frames) >= 5 and len(video.audio.samples) > RATE
    np.testing.assert_array_equal(video.frames[:5], load_video(data, 60).frames[:5])


def test_a_cut_download_in_fragments_is_refused_as_it_states_its_length(tmp_path):
    path, options = tmp_path / "a.m4a", IN_FRAGMENTS | {"movflags": "dash+global_sidx"}
    with av.open(io.BytesIO(sound("m4a"))) as source, av.open(path, "w", "mp4", options) as copy:
        copy.add_stream_from_template(source.streams[0])
        copy.mux([packet for packet in source.demux() if packet.size])
    assert len(load_audio(path).samples) / RATE == pytest.approx(6, abs=0.06)
    with pytest.raises(InputError, match="cut off"):
        load_audio(path.read_bytes()[: path.stat().st_size * 6 // 10])


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", IN_FRAGMENTS),
        ("matroska", "libx264", {"cluster_time_limit": "500"}),
        ("webm", "libvpx", {"live": "1"}),
        ("avi", "mpeg4", {}),
        ("flv", "flv", {}),
        ("mpegts", "libx264", {}),
    ],
)
def test_a_hole_in_a_video_is_an_error_that_names_the_time(form, codec, options):
    data = muxed(form, frames=FRAMES, video_codec=codec, muxer_options=options)
    assert len(load_video(data).frames) == 16
    assert time_named(load_video, spoilt(data, 0.36, 0.3)) == pytest.approx(2.1, abs=1)


def test_an_avi_without_its_index_has_holes_too():
    data = muxed("avi", frames=FRAMES, video_codec="mpeg4", live=True)
    assert time_named(load_video, spoilt(data, 0.36, 0.3)) == pytest.approx(2.1, abs=1)
    with pytest.raises(InputError, match="nothing but zeros"):
        load_video(spoilt(muxed("avi", frames=FRAMES, video_codec="mpeg4"), 0.5, 0.5)[:-1])


def test_one_bad_frame_does_not_lose_a_video():
    data = muxed("mp4", frames=[picture()] * 40)
    with av.open(io.BytesIO(data)) as container:
        bad = container.streams[0].index_entries[21]
        data = data[: bad.pos] + bytes(bad.size) + data[bad.pos + bad.size :]
    video = load_video(data, 40)
    assert len(video.frames) == 39
    assert np.abs(video.frames.astype(int) - picture()).mean() < 6


def copied(data, form, options=None, keep=lambda time: True):
    output = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(output, "w", form, options or {}) as copy:
        copy.add_stream_from_template(source.streams[0])
        copy.mux([p for p in source.demux() if p.size and keep(p.pts * p.time_base)])
    return output.getvalue()


@pytest.mark.parametrize("name", ["flac", "ogg"])
def test_an_excerpt_is_read_and_a_hole_at_either_end_is_not(name):
    data = copied(sound(name), name)
    excerpt = load_audio(copied(data, name, keep=lambda time: 2 <= time < 4))
    assert len(excerpt.samples) / RATE == pytest.approx(2, abs=0.1)
    for start in (0.04, 0.72, 0.8):
        with pytest.raises(InputError, match="damaged"):
            load_audio(spoilt(data, start, 0.15))


def test_a_hole_over_the_first_fragments_header_is_no_stopped_recorder():
    data = copied(sound("m4a"), "mp4", {"frag_duration": "2000000"})
    assert len(load_audio(data).samples) / RATE == pytest.approx(6, abs=0.06)
    assert time_named(load_audio, spoilt(data, 0.3, 0.1)) == pytest.approx(2, abs=0.5)


def test_an_avi_whose_index_counts_the_sounds_bytes():
    data = muxed("avi", frames=FRAMES, video_codec="mpeg4", samples=CLEAN, audio_codec="adpcm_ms")
    assert len(load_audio(data).samples) / RATE == pytest.approx(6, abs=0.06)


def test_a_matroska_file_with_its_index_first_and_an_encoders_delay():
    options = {"reserve_index_space": "5000"}
    data = muxed(
        "matroska", frames=FRAMES, samples=sweep(8000, 6), rate=8000, muxer_options=options
    )
    assert len(load_video(data).frames) == 16


def test_padding_between_rare_frames_is_no_hole():
    times, options = np.r_[:20, 50:70] / 10, {"muxrate": "1000000"}
    data = muxed(
        "mpegts", frames=FRAMES[:40], video_codec="mpeg4", times=times, muxer_options=options
    )
    assert len(load_video(data, 40).frames) == 40


def test_the_alpha_of_rare_frames_is_no_hole():
    output = io.BytesIO()
    with av.open(output, "w", "webm") as container:
        track = container.add_stream("libvpx-vp9", 10, width=48, height=32, pix_fmt="yuva420p")
        track.bit_rate = 2_000_000
        for second, pixels in enumerate(FRAMES[:4]):
            frame = av.VideoFrame.from_ndarray(np.dstack([pixels, pixels[..., 0]]), "rgba")
            frame.pts = 10 * second
            container.mux(track.encode(frame))
        container.mux(track.encode())
    assert load_video(output.getvalue()).timestamps == [0, 1, 2, 3]


def test_a_chained_ogg_is_heard_to_its_end():
    forms = [(sweep(16000), 16000), (np.stack([sweep(44100)] * 2, 1), 44100), (sweep(8000), 8000)]
    parts = [sound_file(*form, "OGG", "VORBIS") for form in forms]
    heard = load_audio(b"".join(parts))
    assert len(heard.samples) / heard.sample_rate == pytest.approx(3, abs=0.06)
    one_by_one = np.concatenate([load_audio(part).resampled(16000) for part in parts])
    assert np.corrcoef(heard.samples, one_by_one)[0, 1] > 0.98  # They may be a sample apart.


@pytest.mark.parametrize(
    ("magic", "speech", "comfort_noise", "rate"),
    [(b"#!AMR\n", (0x3C, 31), 0x44, 8000), (b"#!AMR-WB\n", (0x14, 32), 0x4C, 16000)],
)
def test_amr_with_silence_frames(magic, speech, comfort_noise, rate):
    random = np.random.default_rng(0)
    second = b"".join(bytes(speech[:1]) + random.bytes(speech[1]) for _ in range(50))
    quiet = (bytes([comfort_noise]) + bytes(5) + b"\x7c" * 9) * 5
    heard = load_audio(magic + second + quiet + second)
    assert (len(heard.samples), heard.sample_rate) == (3 * rate, rate)
    assert [part.any() for part in heard.samples.reshape(3, -1)] == [True, False, True]
