"""Audio as mono float32 samples."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, BinaryIO

import numpy as np

from ..errors import InputError
from .sources import as_array, is_encoded, open_source

_BARE_ARRAY_RATE = 16_000
_MIN_RATE, _MAX_RATE = 1_000, 768_000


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
    samples, rate = source, _BARE_ARRAY_RATE
    if isinstance(source, Audio):
        samples, rate = source.samples, source.sample_rate
    elif is_encoded(source):
        with open_source(source) as file:
            samples, rate = _decode(file)
    elif is_audio_pair(source):
        samples, rate = source
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise InputError(f"the sample rate must be from {_MIN_RATE} to {_MAX_RATE} Hz, not {rate}")
    return Audio(_mono(as_array(samples, "a path, URL, bytes or (samples, rate)")), int(rate))


def is_audio_pair(source: object) -> bool:
    return (
        isinstance(source, tuple | list)
        and len(source) == 2
        and isinstance(source[1], Real)
        and not isinstance(source[0], Real)
    )


def _mono(samples: np.ndarray) -> np.ndarray:
    if samples.ndim > 2:
        raise InputError(f"an array of shape {samples.shape} is not mono or multi-channel audio")
    if samples.dtype.kind != "f":
        if samples.dtype.itemsize > 4:
            raise InputError("64-bit integers have no full scale; pass floats, int16 or int32")
        half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
        samples = samples / half_range - (samples.dtype.kind == "u")
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return np.ascontiguousarray(samples, dtype=np.float32)


def _decode(file: BinaryIO) -> tuple[np.ndarray, int]:
    import av

    try:
        with av.open(file, mode="r") as container:
            if not container.streams.audio:
                raise InputError("the file has no sound track")
            to_float = av.AudioResampler(format="fltp")
            pieces, rate = [], container.streams.audio[0].rate
            for frame in container.decode(audio=0):
                rate = frame.sample_rate
                pieces += [piece.to_ndarray().mean(axis=0) for piece in to_float.resample(frame)]
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot decode the audio: {error.strerror}") from error
    if not pieces:
        raise InputError("the file holds no samples")
    return np.concatenate(pieces), rate
