"""Takes what the speakers play out of what the microphone hears.

A filter learns the room and subtracts the echo. What it leaves is still speech to a voice detector,
so a gate lets sound through only if it is well above such remains. Where the filter does badly, the
caller must speak up, but the call does not hear itself. `benchmarks/echo.py` tries the constants.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...stage import SAMPLE_RATE

BLOCK = SAMPLE_RATE * 16 // 1000


def _blocks_in(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE / BLOCK)


def _bin_of(hertz: float) -> int:
    return round(2 * BLOCK * hertz / SAMPLE_RATE)


_LAGS = _blocks_in(0.64)  # The devices' delay and the room's reverberation together.
_BAND_EDGES = [_bin_of(hertz) for hertz in (90, 400, 800, 1500, 2800, 5000)]
_FAINTEST = 1e-8 * BLOCK**2  # As a band's power: about 80 dB under full scale.

_FIRST_DOUBT, _LEAST_DOUBT, _CHANGE = 0.1, 1e-7, 0.01
_STEP, _SURER_BY, _CAUTION = 1.5, 0.25, 0.7

_SPREAD, _DECAY = 0.05, 0.8  # Distortion moves echo to other bands, and it dies away slowly.
_LEAST_LEAK = 0.02  # So that someone may walk by, or tilt the screen.
_MARGIN = 12
_LEARNS_FOR, _REMEMBERS, _REVIEWS_EVERY = _blocks_in(1.5), _blocks_in(4), 8
_LOOKS_BACK, _LEAST_LOUD, _STAYS_OPEN = _blocks_in(0.16), 4, _blocks_in(0.25)


def _power(spectrum: np.ndarray) -> np.ndarray:
    return spectrum.real**2 + spectrum.imag**2


def _bands(values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, _BAND_EDGES)[:-1]


def _spectrum(block: np.ndarray) -> np.ndarray:
    return np.fft.rfft(np.concatenate([np.zeros_like(block), block]))


class Filtered(NamedTuple):
    samples: np.ndarray
    level: np.ndarray
    """Their power in each band, less what resembles the echo, as after a change of volume."""
    echo: np.ndarray
    """The power that the echo may have had in each band."""


class EchoFilter:
    """A Kalman filter for each frequency and lag. It learns slowly while the caller speaks."""

    def __init__(self) -> None:
        self._last_played = np.zeros(BLOCK, np.float32)
        self._played = np.zeros((_LAGS, BLOCK + 1), np.complex64)
        self._room = np.zeros_like(self._played)
        self._doubt = np.full(self._room.shape, _FIRST_DOUBT, np.float32)
        self._unexplained = np.zeros(BLOCK + 1, np.float32)

    def subtract(self, heard: np.ndarray, played: np.ndarray) -> Filtered:
        self._played[1:] = self._played[:-1]
        self._played[0] = np.fft.rfft(np.concatenate([self._last_played, played]))
        self._last_played, power = played, _power(self._played)
        echo = np.fft.irfft((self._room * self._played).sum(axis=0))[BLOCK:]
        rest, taken = _spectrum(heard - echo), _spectrum(echo)
        alike = _power(_bands(rest * taken.conj())) / (_bands(_power(taken)) + _FAINTEST)
        bound = ((_power(self._room) + self._doubt) * power).sum(axis=0)
        if power.any():
            self._learn(rest, power)
        return Filtered(heard - echo, _bands(_power(rest)) - alike, _bands(bound))

    def _learn(self, rest: np.ndarray, power: np.ndarray) -> None:
        self._unexplained += 0.5 * (_power(rest) - self._unexplained)
        expected = (self._doubt * power).sum(axis=0) + _CAUTION * self._unexplained
        gain = self._doubt / (expected + _FAINTEST / 40)
        taps = np.fft.irfft(gain * self._played.conj() * rest)[:, :BLOCK]
        self._room += _STEP * np.fft.rfft(taps, 2 * BLOCK)
        self._doubt *= 1 - _SURER_BY * gain * power
        # A lag that carries much echo at some frequencies is likely to at the others.
        strength = _power(self._room)
        likely = 0.2 * strength + 0.8 * strength[:, : _BAND_EDGES[-1]].mean(axis=1, keepdims=True)
        self._doubt += _CHANGE * (likely - self._doubt) + _LEAST_DOUBT


class EchoCanceller:
    """Without `may_interrupt`, nothing passes until a reply's echo has died away."""

    def __init__(self, may_interrupt: bool = True) -> None:
        self._filter, self._may_interrupt = EchoFilter(), may_interrupt
        self._held = deque[np.ndarray]()
        self._loud = deque[bool](maxlen=_LOOKS_BACK)
        self._levels = deque[np.ndarray](maxlen=_REMEMBERS)
        self._leaks = deque[np.ndarray](maxlen=_REMEMBERS)
        """The share of the echo that the filter left, in each block that was played."""
        self._echo = self._noise = np.zeros(len(_BAND_EDGES) - 1)
        self._usual_leak: np.ndarray | None = None
        self._count, self._since_played, self._open_for = 0, _LAGS, 0

    def distrust(self) -> None:
        """The device lost samples, so the echo may now come at another time."""
        self._leaks.clear()
        self._usual_leak = None

    def clean(self, heard: np.ndarray, played: np.ndarray) -> np.ndarray:
        """Takes a `BLOCK` of each. While the gate is shut it gives silence, and that a little
        late, so that it still has the start of a word when the gate opens.
        """
        filtered = self._filter.subtract(heard, played)
        self._since_played = 0 if played.any() else self._since_played + 1
        self._note(filtered)
        self._loud.append(self._is_loud(filtered.level))
        is_caller = self._may_interrupt and sum(self._loud) >= _LEAST_LOUD
        self._open_for = _STAYS_OPEN if is_caller else self._open_for - 1
        self._held.append(filtered.samples)
        if self._open_for > 0 or self._since_played > _LAGS:
            passed = np.concatenate(self._held)
            self._held.clear()
            return passed
        return np.zeros_like(self._held.popleft()) if len(self._held) > _LOOKS_BACK else heard[:0]

    def _note(self, filtered: Filtered) -> None:
        self._levels.append(filtered.level)
        self._echo = np.maximum(filtered.echo + _SPREAD * filtered.echo.sum(), _DECAY * self._echo)
        if self._count % _REVIEWS_EVERY == 0:
            self._noise = 2 * np.percentile(self._levels, 10, axis=0) + _FAINTEST
            if len(self._leaks) >= _LEARNS_FOR:
                # The caller is in few of them, as their voice stops the reply.
                self._usual_leak = np.percentile(self._leaks, 85, axis=0).clip(_LEAST_LEAK)
        self._count += 1
        if self._since_played == 0:
            self._leaks.append(filtered.level / (self._echo + self._noise))

    def _is_loud(self, level: np.ndarray) -> bool:
        if self._usual_leak is None or self._since_played > _LAGS:
            return False
        return bool(np.mean(level / (self._usual_leak * self._echo + self._noise)) > _MARGIN)
