"""The two telephone codecs of ITU-T G.711, as tables between bytes and 16-bit samples."""

from typing import NamedTuple

import numpy as np

RATE = 8000

_CODES = np.arange(2**8)
_SAMPLES = np.arange(2**16, dtype=np.uint16).view(np.int16).astype(np.int32)


class Law(NamedTuple):
    samples: np.ndarray
    """By code."""
    codes: np.ndarray
    """By a sample's 16 bits, read without a sign."""

    def decode(self, data: bytes) -> np.ndarray:
        return self.samples[np.frombuffer(data, np.uint8)]

    def encode(self, samples: np.ndarray) -> bytes:
        return self.codes[samples.view(np.uint16)].tobytes()


def _law(levels: np.ndarray, steps: np.ndarray, inverted_bits: int) -> Law:
    """A code is a sign bit, set for plus, and the number of one of 128 ranges of magnitude.

    Each range has its level in the middle, and is a step wide.
    """
    plain = _CODES ^ inverted_bits
    samples = np.where(plain >> 7, 1, -1) * levels[plain & 127]
    ranges = np.searchsorted(levels - steps // 2, np.abs(_SAMPLES), "right") - 1
    codes = ((_SAMPLES >= 0) << 7 | ranges) ^ inverted_bits
    return Law(samples.astype(np.int16), codes.astype(np.uint8))


_SEGMENT, _PLACE = np.divmod(np.arange(128), 16)
_MU_STEPS, _A_STEPS = 8 << _SEGMENT, 8 << np.maximum(_SEGMENT, 1)
MU_LAW = _law((33 + 2 * _PLACE) * _MU_STEPS // 2 - 132, _MU_STEPS, 0x7F)
A_LAW = _law((32 * (_SEGMENT > 0) + 1 + 2 * _PLACE) * _A_STEPS // 2, _A_STEPS, 0x55)
