"""A room with a laptop in it: what its microphone hears of its speakers."""

import numpy as np
from scipy import signal

RATE = 24000
SPEECH_LEVEL = 0.05
"""Of a caller at the microphone, as the root of the mean square."""
_PLAYED_LEVEL = 0.06  # About Piper's.


class Room:
    """Small speakers that distort, a delay, reverberation, and noise.

    The decibels are against the caller. At a `drive` of 2, a tone of half the full scale gains
    about 7% of harmonics. `drift` is the share by which the microphone's clock is faster.
    """

    def __init__(
        self, seed=0, delay_s=0.12, reverb_s=0.3, echo_db=0.0, drive=2.0, drift=0.0, noise_db=-40
    ):
        self._random, self._drive, self._drift = np.random.default_rng(seed), drive, drift
        self.gain = 10 ** (echo_db / 20) * SPEECH_LEVEL / _PLAYED_LEVEL
        self._noise = 10 ** (noise_db / 20) * SPEECH_LEVEL
        self._delay_s, self._reverb_s = delay_s, reverb_s
        self._ringing, self._arrived, self._position = np.zeros(2 * RATE), np.zeros(64), 16.0
        self.rearrange()

    def rearrange(self):
        """Other reflections, which together are 6 dB under the direct sound."""
        times = np.arange(round(self._reverb_s * RATE)) / RATE
        response = self._random.normal(size=len(times)) * 1000 ** (-times / self._reverb_s)
        response *= 0.5 / np.linalg.norm(response)
        response[0] = 1
        response = signal.lfilter(*signal.butter(2, 150, "highpass", fs=RATE), response)
        self._response = response / np.linalg.norm(response)

    def hear(self, played, caller=0.0):
        """The microphone's next samples, while these are played."""
        bent = np.tanh(self._drive * played) / self._drive
        echo = self.gain * signal.fftconvolve(bent + 0.05 * self._drive * bent**2, self._response)
        start, count = round(self._delay_s * RATE), len(played)
        self._ringing[start : start + len(echo)] += echo
        now, self._ringing = self._ringing[:count], np.pad(self._ringing[count:], (0, count))
        noise = self._random.normal(0, self._noise, count)
        return (self._sampled(now) + caller + noise).clip(-1, 1).astype(np.float32)

    def _sampled(self, sound):
        """By the microphone's own clock."""
        if not self._drift:
            return sound
        self._arrived = np.concatenate([self._arrived, sound])
        places = self._position + np.arange(len(sound) + 1) * (1 - self._drift)
        near = places[:-1, None].astype(int) + np.arange(-15, 17)
        distances = places[:-1, None] - near
        weights = np.sinc(distances) * np.cos(np.pi * distances / 32) ** 2
        samples = (self._arrived[near] * weights).sum(axis=1)
        used = int(places[-1]) - 16
        self._arrived, self._position = self._arrived[used:], places[-1] - used
        return samples
