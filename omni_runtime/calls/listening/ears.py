"""A caller's sound, in pieces of any size and rate, as frames with their likelihood of speech."""

import numpy as np
import soxr

from ...media import Audio
from ...media.voice_activity import FRAME_SAMPLES, RATE, VoiceDetector, VoiceStream
from .turn_taking import Frame
from .voicing import is_voice

_NO_SAMPLES = np.zeros(0, np.float32)
# After long noise the detector would be slow to notice speech, so its memory is cleared.
_CLEARLY_QUIET, _FORGETS_AFTER_FRAMES = 0.1, 64


class Ears:
    def __init__(self, detector: VoiceDetector) -> None:
        self._stream, self._rest = VoiceStream(detector), _NO_SAMPLES
        self._rate, self._probability, self._quiet_frames = RATE, 0.0, 0
        self._resampler: soxr.ResampleStream | None = None

    def take(self, sound: Audio, arrived: float) -> list[Frame]:
        samples = [self._rest]
        if sound.sample_rate != self._rate:
            samples.append(self._drain())
            self._rate = sound.sample_rate
        if self._rate != RATE and self._resampler is None:
            # The better filters would hold back several frames.
            self._resampler = soxr.ResampleStream(self._rate, RATE, 1, quality="LQ")
        resampler = self._resampler
        samples.append(resampler.resample_chunk(sound.samples) if resampler else sound.samples)
        joined = np.concatenate(samples)
        whole, self._rest = np.split(joined, [len(joined) - len(joined) % FRAME_SAMPLES])
        return self._frames(whole, arrived)

    def flush(self, arrived: float) -> list[Frame]:
        """What is held back. The last frame may be short."""
        rest, self._rest = np.concatenate([self._rest, self._drain()]), _NO_SAMPLES
        return self._frames(rest, arrived)

    def _drain(self) -> np.ndarray:
        resampler, self._resampler = self._resampler, None
        return resampler.resample_chunk(_NO_SAMPLES, last=True) if resampler else _NO_SAMPLES

    def _frames(self, samples: np.ndarray, arrived: float) -> list[Frame]:
        pieces = (samples[at : at + FRAME_SAMPLES] for at in range(0, len(samples), FRAME_SAMPLES))
        return [self._judge(piece, arrived) for piece in pieces]

    def _judge(self, frame: np.ndarray, arrived: float) -> Frame:
        if len(frame) == FRAME_SAMPLES:
            self._probability = float(self._stream.probabilities(frame)[0])
        self._quiet_frames = self._quiet_frames + 1 if self._probability < _CLEARLY_QUIET else 0
        if self._quiet_frames >= _FORGETS_AFTER_FRAMES:
            self._stream.forget()
            self._quiet_frames = 0
        return Frame(frame, self._probability, is_voice(frame, self._probability), arrived)
