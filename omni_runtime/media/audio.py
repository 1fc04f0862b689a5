"""Audio as mono float32 samples."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError
from .files.sound_track import BLOCK_SAMPLES, Sound, find_sound, silence
from .meter import Meter
from .settings import AudioReading, check_limit
from .sources import as_array, check_finite, is_encoded, open_source

_BARE_ARRAY_RATE = _MODEL_RATE = 16_000
_MIN_RATE, _MAX_RATE = 1_000, 768_000
_LONGEST_FRAME_SAMPLES, _HALF_FLOATS_ABOVE_S = 2048, 30 * 60
_SILENT_SHARE = 1e-3  # Of the loudest channel's energy.
_LOUDEST_FLOAT = 64  # Beyond it, they are 16-bit values that were cast and not scaled.


@dataclass(frozen=True)
class Audio:
    samples: np.ndarray
    """float32. A stage gets a file of more than half an hour as float16."""
    sample_rate: int

    def resampled(self, sample_rate: int) -> np.ndarray:
        """Always float32."""
        samples = self.samples.astype(np.float32, copy=False)
        if sample_rate == self.sample_rate:
            return samples
        import soxr

        return soxr.resample(samples, self.sample_rate, sample_rate)


def load_audio(source: Any) -> Audio:
    """A path, URL, bytes, `(samples, rate)` pair or bare 16 kHz array, as mono audio."""
    return read_audio(source, AudioReading(reduce_above_samples=0))


def read_audio(source: Any, settings: AudioReading, meter: Meter | None = None) -> Audio:
    if is_encoded(source):
        with open_source(source, settings) as file:
            if (sound := find_sound(file, settings)) is None:
                raise InputError("the file has no sound track")
            return decode_sound(sound, settings, meter or Meter())
    samples, rate = _samples_and_rate(source)
    channels = as_array(samples, "a path, URL, bytes or (samples, rate)")
    if channels.ndim > 2:
        raise InputError(f"an array of shape {channels.shape} is not mono or multi-channel audio")
    channels = np.atleast_2d(channels)
    channels = channels.T if channels.shape[0] > channels.shape[1] else channels
    check_limit(settings, "seconds", channels.shape[1] / rate)
    channels = _as_floats(channels)
    return _mono(lambda: [channels], lambda blocks: Audio(np.concatenate([*blocks]), rate))


def read_piece(source: Any, settings: AudioReading) -> Audio:
    """The next piece of a stream, as a copy. Its type alone sets its scale, as it may be quiet."""
    if is_encoded(source):
        whole = read_audio(source, settings)
        return Audio(whole.resampled(whole.sample_rate), whole.sample_rate)
    samples, rate = _samples_and_rate(source)
    if hasattr(samples, "__len__") and not len(samples):
        return Audio(np.zeros(0, np.float32), rate)
    piece = as_array(samples, "(samples, rate)")
    if piece.size not in piece.shape:
        raise InputError(f"a call takes mono sound, not an array of shape {piece.shape}")
    if piece.dtype.kind == "f" and np.abs(piece).max() <= _LOUDEST_FLOAT:
        return Audio(piece.astype(np.float32).reshape(-1), rate)
    if piece.dtype not in (np.int16, np.int32):
        raise InputError("the samples must be floats from -1 to 1, or an array of int16 or int32")
    return Audio(piece.astype(np.float32).reshape(-1) / -np.iinfo(piece.dtype).min, rate)


def _samples_and_rate(source: Any) -> tuple[Any, int]:
    samples, rate = source, _BARE_ARRAY_RATE
    if isinstance(source, Audio):
        samples, rate = source.samples, source.sample_rate
    elif is_audio_pair(source):
        samples, rate = reversed(source) if isinstance(source[0], Real) else source
    _check_rate(rate)
    return samples, int(rate)


def is_audio_pair(source: object) -> bool:
    """`(samples, rate)`, or `(rate, samples)` as SciPy and Gradio give it."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    return isinstance(source[0], Real) != isinstance(source[1], Real)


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


def _mono(
    read_blocks: Callable[[], Iterable[np.ndarray]], join: Callable[[Iterable[np.ndarray]], Audio]
) -> Audio:
    """The mean of the channels that sound. Blocks are `[channels, samples]`."""
    energy, energy_of_sum = np.zeros(()), 0.0

    def means() -> Iterator[np.ndarray]:
        nonlocal energy, energy_of_sum
        for block in read_blocks():
            check_finite(block)
            total = block.sum(0)
            energy = energy + np.einsum("cs,cs->c", block, block)
            energy_of_sum += float(np.einsum("s,s", total, total))
            yield total / len(block)

    audio = join(means())
    if energy_of_sum < 0.01 * energy.max():  # One side is wired in reverse.
        del audio
        return join(block[energy.argmax()] for block in read_blocks())
    if 0 < (sounding := np.count_nonzero(energy > _SILENT_SHARE * energy.max())) < len(energy):
        audio.samples[:] *= len(energy) / sounding
    return audio


def _kept_form(sound: Sound, settings: AudioReading, seconds: float) -> tuple[int, type[Any]]:
    """The rate and the type of the samples."""
    rate = settings.reduced_rate
    # A stage would raise a lower rate, so that counts as the model's.
    if not 0 < settings.reduce_above_samples < seconds * max(sound.rate, rate):
        return sound.rate, np.float32
    is_long = rate == _MODEL_RATE and seconds > _HALF_FLOATS_ABOVE_S
    return rate, np.float16 if is_long else np.float32


def cost_of(sound: Sound, settings: AudioReading, seconds: float) -> tuple[float, int]:
    """The bytes that are kept of it, and those that decoding needs besides."""
    rate, dtype = _kept_form(sound, settings, seconds)
    block = BLOCK_SAMPLES * max(sound.channels, rate // sound.rate)
    return seconds * rate * np.dtype(dtype).itemsize, 4 * 4 * block


def decode_sound(sound: Sound, settings: AudioReading, meter: Meter, delay: float = 0) -> Audio:
    """With `delay` seconds of silence in front."""
    _check_rate(sound.rate)
    stated = sound.seconds + delay

    def charge(seconds: float) -> None:
        check_limit(settings, "seconds", seconds)
        meter.charge(*cost_of(sound, settings, seconds))

    def join(blocks: Iterable[np.ndarray]) -> Audio:
        lead = (block[0] for block in silence(round(delay * sound.rate), 1))
        joined, count = _Joined(sound.rate), 0
        for block in itertools.chain(lead, blocks):
            count += len(block)
            charge(seconds := max(count / sound.rate, stated))
            joined.add(block, *_kept_form(sound, settings, seconds))
        if not count:
            raise InputError("the file holds no samples")
        samples, end = joined.samples(), round(stated * joined.rate)
        is_padded = sound.is_padded and end and 0 < len(samples) - end < _LONGEST_FRAME_SAMPLES
        return Audio(samples[:end] if is_padded else samples, joined.rate)

    charge(stated)
    return _mono(sound.read_blocks, join)


class _Joined:
    """Samples that grow in place, with no second copy. Their form may change as they do."""

    def __init__(self, rate: int) -> None:
        self.rate, self._data = rate, bytearray()
        self._dtype: type[Any] = np.float32
        self._resampler: Any = None

    def add(self, block: np.ndarray, rate: int, dtype: type[Any]) -> None:
        if rate != self.rate:
            import soxr

            self._resampler = soxr.ResampleStream(self.rate, rate, 1)
            so_far = np.frombuffer(self._data, np.float32)
            self.rate, self._data = rate, bytearray(self._resampler.resample_chunk(so_far))
        if dtype != self._dtype:
            so_far = np.frombuffer(self._data, self._dtype)
            self._dtype, self._data = dtype, bytearray(so_far.astype(dtype))
        block = np.ascontiguousarray(block)
        self._append(self._resampler.resample_chunk(block) if self._resampler else block)

    def _append(self, block: np.ndarray) -> None:
        largest = np.finfo(self._dtype).max
        self._data += block.clip(-largest, largest).astype(self._dtype, copy=False).tobytes()

    def samples(self) -> np.ndarray:
        if self._resampler:
            self._append(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
        return np.frombuffer(self._data, self._dtype)
