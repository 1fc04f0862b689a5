"""Tells a voice from a cough, which the detector of speech takes for one four times in five."""

import numpy as np

from ...media.voice_activity import RATE

_PERIODS = np.arange(RATE // 400, RATE // 64)  # Of a voice's pitch, in samples.
_LIKELY, _CERTAIN, _PITCHED = 0.9, 0.995, 0.7


def is_voice(frame: np.ndarray, speech_probability: float) -> bool:
    """A vowel has a pitch, and most of a cough has none. Nor has hushed speech: False is doubt."""
    if speech_probability <= _LIKELY or len(frame) < 2 * _PERIODS[-1]:
        return False
    return speech_probability > _CERTAIN or periodicity(frame) > _PITCHED


def periodicity(frame: np.ndarray) -> float:
    """Its best correlation with itself one period later. Noise has about 0.15, and a tone 1."""
    sound = frame.astype(np.float64) - frame.mean()
    products = np.fft.irfft(np.abs(np.fft.rfft(sound, 2 * len(sound))) ** 2)[_PERIODS]
    energy = np.cumsum(sound**2)
    earlier, later = energy[-1 - _PERIODS], energy[-1] - energy[_PERIODS - 1]
    return float((products / np.sqrt(earlier * later + 1e-18)).max())
