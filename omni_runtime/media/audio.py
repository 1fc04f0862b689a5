"""Audio as mono float32 samples."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .container import open_container, sound_track, stated_seconds
from .settings import AudioReading, check_limit
from .sources import as_array, check_finite, is_encoded, open_source

_BARE_ARRAY_RATE = 16_000
_MIN_RATE, _MAX_RATE = 1_000, 768_000
_SILENT_SHARE = 1e-3  # Of the loudest channel's energy.
_LOUDEST_FLOAT = 64  # Beyond it, they are 16-bit values that were cast and not scaled.
_BLOCK_SAMPLES = 2**16
# Their frames stand alone, and tags or padding may lie between them.
_RESYNCING_FORMATS = ("mp3", "aac")


@dataclass(frozen=True)
class Audio:
    samples: np.ndarray
    sample_rate: int

    def resampled(self, sample_rate: int) -> np.ndarray:
        if sample_rate == self.sample_rate:
            return self.samples
        import soxr

        return soxr.resample(self.samples, self.sample_rate, sample_rate)


def load_audio(source: Any) -> Audio:
    """A path, URL, bytes, `(samples, rate)` pair or bare 16 kHz array, as mono audio."""
    return read_audio(source, AudioReading())


def read_audio(source: Any, settings: AudioReading) -> Audio:
    if is_encoded(source):
        with open_source(source, settings) as file:
            if (audio := decode_sound_track(file, settings)) is None:
                raise InputError("the file has no sound track")
            return audio
    samples, rate = source, _BARE_ARRAY_RATE
    if isinstance(source, Audio):
        samples, rate = source.samples, source.sample_rate
    elif is_audio_pair(source):
        samples, rate = reversed(source) if isinstance(source[0], Real) else source
    _check_rate(rate)
    channels = as_array(samples, "a path, URL, bytes or (samples, rate)")
    if channels.ndim > 2:
        raise InputError(f"an array of shape {channels.shape} is not mono or multi-channel audio")
    channels = np.atleast_2d(channels)
    channels = channels.T if channels.shape[0] > channels.shape[1] else channels
    check_limit(settings, "seconds", channels.shape[1] / rate)
    channels = _as_floats(channels)
    return Audio(_mono(lambda: [channels]), int(rate))


def is_audio_pair(source: object) -> bool:
    """`(samples, rate)`, or `(rate, samples)` as SciPy and Gradio give it."""
    return (
        isinstance(source, tuple | list)
        and len(source) == 2
        and isinstance(source[0], Real) != isinstance(source[1], Real)
    )


def _check_rate(rate: float) -> None:
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise InputError(f"the sample rate must be from {_MIN_RATE} to {_MAX_RATE} Hz, not {rate}")


def _as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        samples = samples.astype(np.float32, copy=False)
        if (peak := max(-samples.min(), samples.max())) > 2**16:
            raise InputError(f"float samples must lie from -1 to 1, and these reach {peak:.3g}")
        return samples / 2**15 if peak > _LOUDEST_FLOAT else samples
    bits, unsigned = 8 * samples.dtype.itemsize, samples.dtype.kind == "u"
    if bits > 16 and not unsigned:
        # A list of 16-bit samples becomes a wider array, in which they would pass for silence.
        peak = max(-int(samples.min()), int(samples.max()))
        bits = 16 if peak <= 2**15 else 32 if peak <= 2**31 else bits
    if bits > 32:
        raise InputError("64-bit samples have no full scale; pass floats, int16 or int32")
    return samples.astype(np.float32) / np.float32(2 ** (bits - 1)) - unsigned


def _mono(read_blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """The mean of the channels that sound. Blocks are `[channels, samples]`."""
    sums, energy = bytearray(), np.zeros(())  # It grows in place, with no second copy.
    for block in read_blocks():
        check_finite(block)
        sums += block.sum(0).tobytes()
        energy = energy + np.einsum("cs,cs->c", block, block)
    if not sums:
        raise InputError("the file holds no samples")
    total = np.frombuffer(sums, np.float32)
    if np.einsum("s,s", total, total) < 0.01 * energy.max():  # One side is wired in reverse.
        return np.concatenate([block[energy.argmax()] for block in read_blocks()])
    total /= max(1, int(np.count_nonzero(energy > _SILENT_SHARE * energy.max())))
    return total


def decode_sound_track(file: BinaryIO, settings: AudioReading) -> Audio | None:
    """None if the file has none."""
    with open_container(file, "audio") as container:
        if (track := sound_track(container)) is None:
            return None
        if track.codec_context is None or not (rate := track.codec_context.sample_rate):
            raise InputError("cannot decode the audio: it is empty, or its codec is unknown")
        check_limit(settings, "seconds", stated_seconds(container))
        # A live recording states no length, or that of its first part. Its packets tell.
        if not stated_seconds(container) or "webm" in container.format.name:
            start, tick = track.start_time or 0, float(track.time_base)
            for packet in container.demux(track):
                check_limit(settings, "seconds", ((packet.pts or start) - start) * tick)
    _check_rate(rate)
    return Audio(_mono(lambda: _blocks(file, rate, settings)), rate)


def _blocks(file: BinaryIO, rate: int, settings: AudioReading) -> Iterator[np.ndarray]:
    with open_container(file, "audio") as container:
        track, count = sound_track(container), 0
        for frame in _converted(_frames(container, track), track.layout, rate):
            count += frame.samples
            check_limit(settings, "seconds", count / rate)
            yield frame.to_ndarray().reshape(frame.samples, -1).T


def _frames(container: Any, track: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name not in _RESYNCING_FORMATS:
                raise InputError("the file is cut off or damaged") from None


def _converted(frames: Iterator[Any], layout: Any, rate: int) -> Iterator[Any]:
    """As floats in long blocks. Files that were joined may change their rate or channels."""
    import av

    def form(frame: Any) -> tuple[Any, ...]:
        return frame.format.name, frame.layout.name, frame.sample_rate

    for _, run in itertools.groupby(frames, form):
        resampler = av.AudioResampler("flt", layout, rate, frame_size=_BLOCK_SAMPLES)
        for frame in itertools.chain(run, [None]):
            if frame is not None:
                frame.pts = None
            yield from resampler.resample(frame)
