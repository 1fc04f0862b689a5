"""An ordinary video file gives the frames of a clean one."""

import struct
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from media_files import muxed, picture, saved, sweep
from PIL import Image

from omni_runtime import InputError
from omni_runtime.media import Video, load_video
from omni_runtime.media.files import picture_track
from omni_runtime.media.files.frame_choice import spread_over_time
from omni_runtime.media.kinds import kind_of
from omni_runtime.media.settings import VideoReading
from omni_runtime.media.video import read_video

# Each frame's number is the brightness of its left quarter, in steps of six.
FRAMES = np.stack([picture()] * 41)
FRAMES[:, :, :24] = 6 * np.arange(41)[:, None, None, None]


def gif():
    first, *rest = map(Image.fromarray, FRAMES)
    return saved(first, "GIF", append_images=rest, duration=100)


def open_groups(track):
    track.options = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0", "crf": "15"}


def intra_refresh(track):
    track.options = {"x264-params": "intra-refresh=1:keyint=8:bframes=0:scenecut=0", "crf": "15"}


FILES = {
    "mp4": lambda: muxed("mp4", frames=FRAMES),
    "mov": lambda: muxed("mov", frames=FRAMES),
    "webm": lambda: muxed("webm", frames=FRAMES, video_codec="libvpx-vp9"),
    "mkv": lambda: muxed("matroska", frames=FRAMES),
    "avi": lambda: muxed("avi", frames=FRAMES, video_codec="mpeg4"),
    "gif": gif,
    "open groups": lambda: muxed("mp4", frames=FRAMES, configure=open_groups),
}
WITHOUT_LENGTHS = {
    "browser": lambda: muxed(
        "webm", frames=FRAMES, video_codec="libvpx", live=True, muxer_options={"live": "1"}
    ),
    "fragmented": lambda: muxed(
        "mp4", frames=FRAMES, live=True, muxer_options={"movflags": "frag_keyframe+empty_moov"}
    ),
    "intra refresh": lambda: muxed("mp4", frames=FRAMES, configure=intra_refresh),
    "padded gif": lambda: gif()[:-1] + b"\0" * 300,
    "transport stream": lambda: muxed("mpegts", frames=FRAMES),
    "avi with b-frames": lambda: muxed("avi", frames=FRAMES),
}


def numbers(video):
    return (video.frames[:, :, :16].mean((1, 2, 3)) / 6).round().tolist()


@pytest.mark.parametrize("name", FILES | WITHOUT_LENGTHS)
def test_each_format_under_a_wrong_name(name, tmp_path):
    (tmp_path / "clip.jpg").write_bytes((FILES | WITHOUT_LENGTHS)[name]())
    for count in (1, 2, 5, 9, 41):
        video, chosen = (
            load_video(tmp_path / "clip.jpg", count),
            np.linspace(0, 40, count).astype(int),
        )
        assert numbers(video) == chosen.tolist()
        assert np.abs(video.frames.astype(int) - FRAMES[chosen]).mean() < 6
        assert [*video.timestamps, video.duration] == pytest.approx([*chosen / 10, 4.1])
    assert len(load_video(tmp_path / "clip.jpg", 100).frames) == 41


@pytest.mark.parametrize("name", FILES)
def test_a_cut_off_file_is_refused(name):
    data = FILES[name]()
    for share in (0.6, 0.8):
        with pytest.raises(InputError, match="cut off"):
            load_video(data[: int(share * len(data))])


def test_a_stream_without_time_stamps():
    assert numbers(load_video(muxed("h264", frames=FRAMES), 5)) == [0, 10, 20, 30, 40]


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_metadata(turns):
    stored = np.rot90(FRAMES[:3], -turns, (1, 2))
    data = muxed(
        "mp4", frames=stored, configure=lambda track: track.set_display_rotation(90 * turns)
    )
    assert np.abs(load_video(data).frames.astype(int) - FRAMES[:3]).mean() < 6


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_every_display_matrix(is_transposed, signs):
    """By the MP4 standard, a stored pixel's row vector times the matrix is where it is shown."""
    matrix = np.diag(signs)[::-1] if is_transposed else np.diag(signs)
    data = bytearray(plain := muxed("mp4", frames=FRAMES[:1]))
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = struct.pack(">5i", *matrix[0] << 16, 0, *matrix[1] << 16)
    (stored,), (shown,) = load_video(plain).frames, load_video(data).frames
    y, x = np.mgrid[:64, :96]
    places = np.dstack([x, y]) @ matrix
    places -= places.min((0, 1))
    np.testing.assert_array_equal(shown[places[..., 1], places[..., 0]], stored)


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_video_and_a_still_is_an_image(form, tmp_path):
    first, *rest = map(Image.fromarray, FRAMES[::8])
    data = saved(first, form, append_images=rest, duration=[100, 100, 100, 1700, 2000, 500])
    video = load_video(data)
    assert numbers(video) == [0, 8, 16, 24, 32, 40]
    assert [*video.timestamps, video.duration] == pytest.approx([0, 0.1, 0.2, 0.3, 2, 4, 4.5])
    assert numbers(load_video(data, 3)) == [0, 32, 40]
    with pytest.raises(InputError, match="cut off"):
        load_video(data[: len(data) * 3 // 4])
    for content, kind in ((data, "video"), (saved(first, form), "image")):
        (tmp_path / "file").write_bytes(content)
        assert kind_of(tmp_path / "file") == kind
    assert numbers(load_video(tmp_path / "file")) == [0]


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_laid_on_white(form):
    alpha = np.where(np.arange(96) // 32 == 1, 0, 255).astype(np.uint8)[None].repeat(64, 0)
    first, *rest = (Image.fromarray(np.dstack([frame, alpha])) for frame in FRAMES[::20])
    video = load_video(saved(first, form, append_images=rest, duration=100))
    assert numbers(video) == [0, 20, 40]
    assert video.frames[:, :, 32:64].min() == 255


def test_a_photo_with_exif_is_a_video_of_one_frame():
    exif = Image.Exif()
    exif[0x010F], exif[0x0112] = "Maker", 6
    data = saved(Image.fromarray(np.rot90(FRAMES[5])), "JPEG", exif=exif)
    assert numbers(load_video(data)) == [5]


def test_pixels_that_are_not_square():
    def stretch(track):
        track.codec_context.sample_aspect_ratio = Fraction(2)

    data = muxed("mp4", frames=FRAMES[:3, :, ::2], configure=stretch)
    assert np.abs(load_video(data).frames.astype(int) - FRAMES[:3]).mean() < 6


@pytest.mark.parametrize("form", ["mp4", "matroska"])
def test_a_variable_frame_rate_is_sampled_by_time(form):
    times = [*np.arange(31) / 30, *range(2, 12)]  # Thirty frames in one second, then one a second.
    video = load_video(muxed(form, frames=FRAMES, times=times), 12)
    assert video.timestamps == pytest.approx(range(12))
    assert numbers(video) == [0, *range(30, 41)]


def test_frames_are_distinct_however_uneven_their_times():
    for seed in range(200):
        random = np.random.default_rng(seed)
        times = np.cumsum(random.pareto(0.7, random.integers(2, 40)) + 0.01)
        chosen = spread_over_time(times, count := int(random.integers(2, 50)))
        assert len(set(chosen)) == min(count, len(times))
        assert (chosen[0], chosen[-1]) == (0, len(times) - 1)


def test_the_sound_track_is_heard_on_request():
    data = muxed("mp4", frames=FRAMES, samples=sweep(48000, 4))
    assert load_video(data).audio is None
    heard = load_video(data, with_audio=True).audio.resampled(16000)
    assert np.abs(heard[:64000] - sweep(16000, 4)).mean() < 0.02
    assert load_video(FILES["mp4"](), with_audio=True).audio is None


def test_work_and_memory_follow_the_frames_kept(monkeypatch):
    data = muxed("mp4", frames=[picture(320, 240)] * 1000, video_codec="mpeg4")
    decoded, original = [], picture_track._decode_needed

    def counting(*args):
        for frame in original(*args):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(picture_track, "_decode_needed", counting)
    tracemalloc.start()
    video = load_video(data, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(video.frames) == 4 <= len(decoded) <= 4 * 8
    assert peak < 3 * video.frames.nbytes


def test_large_frames_are_reduced():
    video = read_video(FILES["mp4"](), VideoReading(reduce_above_pixels=6000), None)
    assert video.frames.shape == (16, 32, 48, 3)


@pytest.mark.parametrize(
    ("unit", "limit"), [("pixels", 6000), ("seconds", 4), ("frames", 15), ("bytes", 99)]
)
def test_limits(unit, limit):
    for data in (FILES["mp4"](), WITHOUT_LENGTHS["browser"]()):
        with pytest.raises(
            InputError, match=f"limit is {limit:,} .media_io_kwargs.video.max_{unit}"
        ):
            read_video(data, VideoReading(**{f"max_{unit}": limit}), None)


def test_a_long_last_gap_is_not_counted_twice():
    video = load_video(muxed("matroska", frames=FRAMES[:4], times=[0, 0.1, 0.2, 60]))
    assert video.duration == pytest.approx(60.1, abs=0.1)


def test_an_array_has_one_scale_and_a_hand_made_video_is_checked():
    fade = np.float32([1, 100, 200])[:, None, None, None].repeat(3, 3)
    assert load_video(fade).frames[:, 0, 0, 0].tolist() == [1, 100, 200]
    assert load_video(Video(fade / 200, [0, 1, 2], 3)).frames.max() == 255
    for video, cause in (
        (Video(fade * np.nan, [0, 1, 2], 3), "NaN"),
        (Video(fade, [0], 3), "1 entries"),
    ):
        with pytest.raises(InputError, match=cause):
            load_video(video)


def test_a_sound_file_is_no_video():
    with pytest.raises(InputError, match="no picture track"):
        load_video(muxed("ipod", samples=sweep(48000)))
