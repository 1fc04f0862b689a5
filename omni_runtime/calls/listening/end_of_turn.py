"""Whether a caller's sentence sounds finished, by Smart Turn."""

import logging
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ConfigError, reading
from ...hub import Repository
from ...media.voice_activity import RATE, open_small_model

logger = logging.getLogger(__name__)

MODEL_FILE = "smart-turn-v3.2-cpu.onnx"
JUDGED_SAMPLES = 8 * RATE
_FFT_SAMPLES, _HOP, _MELS = 400, 160, 80


class EndOfTurn:
    """Safe to call from several threads. `model` is a hub id, a folder or an ONNX file."""

    def __init__(self, model: str) -> None:
        self._model, self._loading = model, threading.Lock()
        self._session: Any = None
        self.was_tried = False

    def load(self) -> None:
        with self._loading:
            if self.was_tried:
                return
            self.was_tried = True
            try:
                is_file = self._model.endswith(".onnx")
                path = Path(self._model) if is_file else Repository(self._model).file(MODEL_FILE)
                with reading(path):
                    session = open_small_model(path)
                    _probability(session, np.zeros(RATE, np.float32))
                self._session = session
            except ConfigError as error:
                advice = "Silence alone ends a turn; the deploy key 'turn_model' takes a path"
                logger.warning("The end-of-turn model cannot be had: %s. %s", error, advice)

    def is_finished(self, samples: np.ndarray) -> bool | None:
        """None if there is no model."""
        self.load()
        return None if self._session is None else _probability(self._session, samples) > 0.5


def _probability(session: Any, samples: np.ndarray) -> float:
    return float(session.run(None, {"input_features": features(samples)[None]})[0].item())


def features(samples: np.ndarray) -> np.ndarray:
    """The log-mel of the last 8 s, with silence in front, scaled to a variance of 1."""
    sound = np.pad(samples[-JUDGED_SAMPLES:], (max(JUDGED_SAMPLES - len(samples), 0), 0))
    sound = np.pad(
        (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7), _FFT_SAMPLES // 2, "reflect"
    )
    windows = np.lib.stride_tricks.sliding_window_view(sound, _FFT_SAMPLES)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(windows * _TAPER)) ** 2
    # Not a matmul, whose library would start threads that spin on the stages' cores.
    mel = np.log10(np.maximum(np.einsum("mf,tf->mt", _FILTERS, power), 1e-10))
    return (np.maximum(mel, mel.max() - 8) + 4) / 4


def _mel_filters() -> np.ndarray:
    """Slaney's: even steps up to 1 kHz, which is 15 mels, and even ratios above."""
    ratio = 6.4 ** (1 / 27)
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / np.log(ratio), _MELS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * ratio ** (mels - 15))
    bins = np.fft.rfftfreq(_FFT_SAMPLES, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(bins, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners]
    return np.array(filters, np.float32)


_FILTERS, _TAPER = _mel_filters(), np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
