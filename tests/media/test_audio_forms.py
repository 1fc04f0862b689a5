"""An ordinary sound file gives the samples of a clean one."""

import io
import struct

import numpy as np
import pytest
import soundfile
import torch
from media_files import muxed, picture, saved, sound_file, sweep
from PIL import Image

from omni_runtime import InputError
from omni_runtime.media import load_audio
from omni_runtime.media.audio import read_audio
from omni_runtime.media.settings import AudioReading

CLEAN = sweep(48000, 2)
FILES = {
    **{
        f"wav-{subtype}": (sound_file(CLEAN, 48000, "WAV", subtype), error)
        for subtype, error in {
            "PCM_U8": 0.02,
            "PCM_16": 1e-4,
            "PCM_24": 1e-6,
            "PCM_32": 1e-6,
            "FLOAT": 0,
            "DOUBLE": 0,
            "ULAW": 0.02,
            "ALAW": 0.02,
        }.items()
    },
    "wavex": (sound_file(CLEAN, 48000, "WAVEX"), 1e-4),
    "rf64": (sound_file(CLEAN, 48000, "RF64"), 1e-4),
    "aiff": (sound_file(CLEAN, 48000, "AIFF"), 1e-4),
    "flac": (sound_file(CLEAN, 48000, "FLAC"), 1e-4),
    "mp3": (sound_file(CLEAN, 48000, "MP3"), 0.05),
    "mp3-tagged": (muxed("mp3", samples=CLEAN, audio_codec="libmp3lame"), 0.08),
    "vorbis": (sound_file(CLEAN, 48000, "OGG", "VORBIS"), 0.05),
    "opus": (muxed("ogg", samples=CLEAN, audio_codec="libopus"), 0.08),
    "m4a": (muxed("ipod", samples=CLEAN), 0.08),
    "webm": (muxed("webm", samples=CLEAN, audio_codec="libopus"), 0.08),
}


def assert_sounds_like(audio, expected, error, rate=48000):
    """`error` is relative to the signal. Lossy formats end on a frame, a few ms off either way."""
    assert (audio.sample_rate, audio.samples.dtype) == (rate, np.float32)
    extra = len(audio.samples) - len(expected)
    assert -128 <= extra <= 1152 if error > 0.02 else extra == 0
    difference = audio.samples[: len(expected)] - expected[: len(audio.samples)]
    assert np.linalg.norm(difference) <= error * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FILES)
def test_each_format_under_a_wrong_name_and_cut_off(name, tmp_path):
    data, error = FILES[name]
    (tmp_path / "sound.png").write_bytes(data)
    assert_sounds_like(load_audio(tmp_path / "sound.png"), CLEAN, error)
    for share in (0.3, 0.5, 0.9):
        with pytest.raises(InputError, match="cut off"):
            load_audio(data[: int(share * len(data))])


@pytest.mark.parametrize("name", ["mp3-tagged", "opus", "webm"])
def test_a_download_that_left_zeros_is_refused(name):
    data = FILES[name][0]
    with pytest.raises(InputError, match="nothing but zeros"):
        load_audio(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_streamed_wav_has_no_length(length):
    data, unknown = FILES["wav-PCM_16"][0], struct.pack("<I", length)
    streamed = data[:4] + unknown + data[8:40] + unknown + data[44:]
    assert_sounds_like(load_audio(streamed), CLEAN, 1e-4)


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("webm", "libopus", {"live": "1"}),
        ("flac", "flac", {}),
        ("mp4", "alac", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_live_recording_has_no_duration(form, codec, options):
    data = muxed(form, samples=CLEAN, audio_codec=codec, live=True, muxer_options=options)
    assert_sounds_like(load_audio(data), CLEAN, 0.08)


@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"]
)
def test_a_big_endian_wav_equals_a_little_endian_one(subtype):
    buffer = io.BytesIO()
    soundfile.write(buffer, np.stack([CLEAN, CLEAN], 1), 48000, subtype, "BIG", "WAV")
    data = buffer.getvalue()
    assert data.startswith(b"RIFX")
    assert_sounds_like(load_audio(data), load_audio(FILES[f"wav-{subtype}"][0]).samples, 1e-7)
    with pytest.raises(InputError, match="cut off"):
        load_audio(data[: len(data) // 2])


@pytest.mark.parametrize("codec", ["pcm_s16be", "pcm_s24be"])
def test_an_aiff_that_was_written_to_a_pipe(codec):
    data = muxed("aiff", samples=CLEAN, audio_codec=codec, live=True)
    assert_sounds_like(load_audio(data), CLEAN, 1e-4)


@pytest.mark.parametrize("name", ["flac", "live", "reversed"])
def test_a_long_clip_is_brought_to_the_models_rate_as_the_model_would(name):
    data = {
        "flac": FILES["flac"][0],
        "live": muxed("flac", samples=CLEAN, audio_codec="flac", live=True),
        "reversed": sound_file(np.stack([CLEAN, -CLEAN], 1), 48000),
    }[name]
    reduced = read_audio(data, AudioReading(reduce_above_samples=len(CLEAN) - 1))
    assert_sounds_like(reduced, load_audio(data).resampled(16000), 1e-6, 16000)
    assert read_audio(data, AudioReading(reduce_above_samples=len(CLEAN))).sample_rate == 48000


@pytest.mark.parametrize("tail", [b"\0" * 3000, b"TAG" + b"x" * 125, b"junk" * 300])
def test_what_follows_an_mp3_is_ignored(tail):
    assert_sounds_like(load_audio(FILES["mp3"][0] + tail), CLEAN, 0.05)


def test_joined_mp3s_are_heard_to_the_end():
    parts = [
        muxed("mp3", samples=sweep(r), rate=r, audio_codec="libmp3lame") for r in (44100, 22050)
    ]
    audio = load_audio(b"".join(parts))
    assert len(audio.samples) / audio.sample_rate == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 96000, 192000])
def test_any_rate(rate):
    heard = load_audio(sound_file(sweep(rate), rate, "FLAC")).resampled(16000)
    np.testing.assert_allclose(heard[200:-200], sweep(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    "gains", [(1, 1), (1, 0), (0, 1), (1, 0.001), (1, -1), (1.5, 0.5), (0, 0, 1, 0, 0, 0)]
)
def test_silent_and_reversed_channels_do_not_change_the_level(gains):
    channels = CLEAN[:, None] * np.float32(gains)
    for source in (sound_file(channels, 48000), (channels, 48000), (channels.T, 48000)):
        assert_sounds_like(load_audio(source), CLEAN, 2e-3)


@pytest.mark.parametrize(
    ("samples", "error"),
    [
        ((CLEAN * 128 + 128).round().astype(np.uint8), 0.01),
        ((CLEAN * 2**15).astype(np.int16), 1e-4),
        ((CLEAN * 2**31).astype(np.int32), 1e-6),
        ((CLEAN * 2**15).astype(np.int32), 1e-4),
        ((CLEAN * 2**15).astype(int).tolist(), 1e-4),
        (torch.tensor(CLEAN)[None].bfloat16(), 0.01),
        (CLEAN.astype(np.float64), 0),
        (CLEAN * 2**15, 0),
    ],
    ids=lambda value: "",
)
def test_arrays_with_their_rate_on_either_side(samples, error):
    assert_sounds_like(load_audio((samples, 48000)), CLEAN, error)
    assert_sounds_like(load_audio((48000, samples)), CLEAN, error)


def test_the_callers_array_is_not_changed_and_silence_stays_silence():
    channels = np.ones((2, 100), np.float32)
    assert load_audio(channels).samples.tolist() == [1] * 100
    assert channels.min() == 1
    assert load_audio(np.zeros((2, 100))).samples.tolist() == [0] * 100


def test_ten_minutes():
    long = np.tile(sweep(8000, 10), 60)
    assert_sounds_like(load_audio(sound_file(long, 8000, "FLAC")), long, 1e-4, 8000)


def test_the_length_limit_holds_with_and_without_a_header():
    live = muxed(
        "webm", samples=CLEAN, audio_codec="libopus", live=True, muxer_options={"live": "1"}
    )
    for source in (FILES["flac"][0], live, (CLEAN, 48000)):
        with pytest.raises(InputError, match=r"limit is 1 \(media_io_kwargs.audio.max_seconds\)"):
            read_audio(source, AudioReading(max_seconds=1))
    # This header states 100 hours, and what follows it would be found to be cut off.
    header = bytearray(FILES["flac"][0][:9000])
    header[21:26] = (header[21] >> 4 << 36 | 48000 * 360_000).to_bytes(5)
    with pytest.raises(InputError, match="360,000 seconds"):
        load_audio(header)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (sound_file(np.float32([0, np.nan]), 8000, "WAV", "FLOAT"), "NaN"),
        (sound_file(np.zeros(0), 8000), "no samples"),
        (b"", "empty"),
        (saved(Image.fromarray(picture()), "PNG"), "no sound track"),
        (b"<html>Not found</html>", "cannot decode"),
        (np.array([2**40, 0]), "no full scale"),
    ],
    ids=lambda value: "",
)
def test_bad_audio_names_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        load_audio(source)


def test_a_playlist_does_not_lead_to_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(FILES["wav-PCM_16"][0])
    with pytest.raises(InputError, match="cannot decode"):
        load_audio(b"ffconcat version 1.0\nfile other.wav\n")
