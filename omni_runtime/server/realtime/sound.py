"""A call's sound as the bytes of its formats, in each direction."""

import numpy as np

from ...media import Audio
from ...stage import SAMPLE_RATE
from ..routes.audio_formats import Tempo, to_pcm
from . import g711

PCM = "audio/pcm"
_LAWS = {"audio/pcmu": g711.MU_LAW, "audio/pcma": g711.A_LAW}
_PIECES_A_SECOND = 5
_FACTOR = SAMPLE_RATE // g711.RATE
# Flat to 3.3 kHz, and 70 dB down from 4.1 kHz. It shifts the sound by 3 ms.
_LOW_PASS = np.sinc(np.arange(-72, 73) * 2 * 3700 / SAMPLE_RATE) * np.kaiser(145, 7)
_LOW_PASS = (_LOW_PASS / _LOW_PASS.sum()).astype(np.float32)


class Decoder:
    """Of one stream, whose pieces may be cut in the middle of a sample."""

    def __init__(self, audio_format: str) -> None:
        self.format, self._law, self._odd_byte = audio_format, _LAWS.get(audio_format), b""

    def decode(self, data: bytes) -> Audio:
        if self._law:
            return Audio(self._law.decode(data) / np.float32(2**15), g711.RATE)
        data = self._odd_byte + data
        samples = np.frombuffer(data, "<i2", len(data) // 2)
        self._odd_byte = data[samples.nbytes :]
        return Audio(samples / np.float32(2**15), SAMPLE_RATE)


class Encoder:
    """Of one reply. At the usual speed it holds no sound back, as a resampling library would."""

    def __init__(self, audio_format: str, speed: float = 1) -> None:
        self._law = _LAWS.get(audio_format)
        self._tempo = None if speed == 1 else Tempo(speed)
        self._before = np.zeros(len(_LOW_PASS) - 1, np.float32)
        self._piece_bytes = (g711.RATE if self._law else 2 * SAMPLE_RATE) // _PIECES_A_SECOND

    def encode(self, samples: np.ndarray, is_last: bool = False) -> list[bytes]:
        """In short pieces: some clients take no message over 1 MiB."""
        if self._tempo:
            samples = self._tempo.change(samples, is_last)
        if self._law:
            data = self._law.encode(np.frombuffer(to_pcm(self._for_telephone(samples)), "<i2"))
        else:
            data = to_pcm(samples)
        return [data[at : at + self._piece_bytes] for at in range(0, len(data), self._piece_bytes)]

    def _for_telephone(self, samples: np.ndarray) -> np.ndarray:
        joined = np.concatenate([self._before, samples])
        if len(joined) < len(_LOW_PASS):
            self._before = joined
            return samples[:0]
        windows = np.lib.stride_tricks.sliding_window_view(joined, len(_LOW_PASS))[::_FACTOR]
        self._before = joined[_FACTOR * len(windows) :]
        return np.einsum("st,t->s", windows, _LOW_PASS)
