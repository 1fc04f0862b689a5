"""Media files in many forms, made in memory."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile


class Pipe(io.RawIOBase):
    """An output that cannot seek, so that a muxer leaves out lengths and durations."""

    def __init__(self):
        self.data = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)

    def getvalue(self):
        return bytes(self.data)


def picture(width=96, height=64):
    """Smooth enough for lossy formats, and unlike itself when turned or mirrored."""
    y, x = np.mgrid[:height, :width]
    channels = [255 * x / width, 255 * y / height, 128 + 90 * np.sin(4 * x / width + y / height)]
    return np.stack(channels, 2).astype(np.uint8)


def saved(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def sweep(rate, seconds=1.0):
    time = np.arange(round(rate * seconds)) / rate
    return (0.5 * np.sin(2 * np.pi * (300 + 200 * time / seconds) * time)).astype(np.float32)


def sound_file(samples, rate, form="WAV", subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=form)
    return buffer.getvalue()


def muxed(
    form,
    *,
    frames=(),
    times=None,
    video_codec="libx264",
    samples=None,
    rate=48000,
    audio_codec="aac",
    live=False,
    muxer_options=None,
    configure=lambda track: None,
):
    """A file with a picture track, a mono sound track or both. `times` are in seconds."""
    output = Pipe() if live else io.BytesIO()
    with av.open(output, "w", format=form, options=muxer_options or {}) as container:
        if len(frames):
            video = container.add_stream(video_codec, rate=10)
            video.height, video.width = frames[0].shape[:2]
            video.codec_context.time_base = Fraction(1, 10 if times is None else 1000)
            video.codec_context.gop_size = 8
            video.bit_rate = 2_000_000
            configure(video)
        if samples is not None:
            audio = container.add_stream(audio_codec, rate=rate, layout="mono")
            audio.bit_rate = 128_000
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*audio.encode(frame), *audio.encode()])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = index if times is None else round(1000 * times[index])
            container.mux(video.encode(frame))
        if len(frames):
            container.mux(video.encode())
    return output.getvalue()
