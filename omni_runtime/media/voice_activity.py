"""Where someone speaks, by Silero VAD."""

import os
from importlib.metadata import distribution

import numpy as np

RATE = 16_000
FRAME_SAMPLES = 512

_MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"
_CONTEXT_SAMPLES, _STATE_SHAPE = 64, (1, 1, 128)
_STARTS_ABOVE, _ENDS_BELOW = 0.5, 0.35  # The makers' thresholds.


class VoiceDetector:
    """Safe to call from several threads."""

    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        # The package is not imported, as that would limit torch to one thread.
        path = str(distribution("silero-vad").locate_file(_MODEL_FILE))
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """Of speech, for each frame of some float32 samples at `RATE`."""
        padded = np.pad(samples, (_CONTEXT_SAMPLES, -len(samples) % FRAME_SAMPLES))
        width = _CONTEXT_SAMPLES + FRAME_SAMPLES
        frames = np.lib.stride_tricks.sliding_window_view(padded, width)[::FRAME_SAMPLES]
        state = np.zeros(_STATE_SHAPE, np.float32)
        inputs = {"input": np.ascontiguousarray(frames), "h": state, "c": state}
        return self._session.run(["speech_probs"], inputs)[0].reshape(-1)


def is_speech(probabilities: np.ndarray) -> np.ndarray:
    """For each frame. One between the two thresholds is as the frame before it."""
    is_clear = (probabilities > _STARTS_ABOVE) | (probabilities < _ENDS_BELOW)
    last_clear = np.maximum.accumulate(np.where(is_clear, np.arange(len(probabilities)), 0))
    return probabilities[last_clear] > _STARTS_ABOVE


def runs(flags: np.ndarray) -> np.ndarray:
    """`[runs, 2]`: where each run of true values starts and ends."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
