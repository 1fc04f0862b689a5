from importlib.metadata import distribution

import numpy as np
import onnxruntime

from omni_runtime.media import load_audio
from omni_runtime.media.voice_activity import VoiceDetector, is_speech, runs
from omni_runtime.samples import sample_audio


def test_it_equals_the_makers_model_for_one_frame_at_a_time():
    samples = np.pad(load_audio(sample_audio()).resampled(16000)[:20_001], (8000, 0))
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    session, state = onnxruntime.InferenceSession(str(path)), np.zeros((2, 1, 128), np.float32)
    padded, expected = np.pad(samples, (64, 512)), []
    for start in range(0, len(samples), 512):
        inputs = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, inputs)
        expected.append(probability.item())
    assert min(expected) < 0.1 < 0.9 < max(expected)
    np.testing.assert_allclose(VoiceDetector().probabilities(samples), expected, atol=1e-4)


def test_speech_starts_above_one_threshold_and_ends_below_another():
    probabilities = np.array([0.4, 0.6, 0.4, 0.3, 0.4, 0.9])
    assert runs(is_speech(probabilities)).tolist() == [[1, 3], [5, 6]]
