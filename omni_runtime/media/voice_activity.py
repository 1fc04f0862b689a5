"""Where someone speaks, by Silero VAD."""

import os
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

RATE = 16_000
FRAME_SAMPLES = 512

_MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"
_CONTEXT_SAMPLES, _STATE_SHAPE = 64, (1, 1, 128)
_STARTS_ABOVE, _ENDS_BELOW = 0.5, 0.35  # The makers' thresholds.


def open_small_model(path: Path) -> Any:
    """An ONNX session on one thread, as the stages need the other cores."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class VoiceDetector:
    """Safe to call from several threads."""

    def __init__(self) -> None:
        # The package is not imported, as that would limit torch to one thread.
        path = distribution("silero-vad").locate_file(_MODEL_FILE)
        self._session = open_small_model(Path(str(path)))

    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """Of speech, for each frame of some float32 samples at `RATE`."""
        return VoiceStream(self).probabilities(samples)


class VoiceStream:
    """The detector's memory of one stream of sound."""

    def __init__(self, detector: VoiceDetector) -> None:
        self._session, self._context = detector._session, np.zeros(_CONTEXT_SAMPLES, np.float32)
        self.forget()

    def forget(self) -> None:
        self._state = [np.zeros(_STATE_SHAPE, np.float32)] * 2

    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """For the next frames. The last is filled up with silence."""
        rest = np.zeros(-len(samples) % FRAME_SAMPLES, np.float32)
        padded, width = (
            np.concatenate([self._context, samples, rest]),
            _CONTEXT_SAMPLES + FRAME_SAMPLES,
        )
        frames = np.lib.stride_tricks.sliding_window_view(padded, width)[::FRAME_SAMPLES]
        inputs = {"input": np.ascontiguousarray(frames), "h": self._state[0], "c": self._state[1]}
        probabilities, *self._state = self._session.run(["speech_probs", "hn", "cn"], inputs)
        self._context = padded[-_CONTEXT_SAMPLES:]
        return probabilities.reshape(-1)


def is_speech(probabilities: np.ndarray) -> np.ndarray:
    """For each frame. One between the two thresholds is as the frame before it."""
    is_clear = (probabilities > _STARTS_ABOVE) | (probabilities < _ENDS_BELOW)
    last_clear = np.maximum.accumulate(np.where(is_clear, np.arange(len(probabilities)), 0))
    return probabilities[last_clear] > _STARTS_ABOVE


def runs(flags: np.ndarray) -> np.ndarray:
    """`[runs, 2]`: where each run of true values starts and ends."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
