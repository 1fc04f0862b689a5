"""Whisper, as the ears of a model that has none."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from omni_runtime.hub import model_folder
from omni_runtime.media import Audio
from omni_runtime.stage import StageContext

_SAMPLE_RATE = 16_000
_WINDOW_SAMPLES = 30 * _SAMPLE_RATE
_FRAME_SAMPLES = _SAMPLE_RATE // 10
_QUIET_RMS = 0.002  # -54 dB
_KEPT_QUIET_FRAMES = 5
_STEADY_FRAMES, _STEADY_RATIO = 9, 1.25


def without_silence(samples: np.ndarray) -> np.ndarray:
    """Keep half a second of quiet round each sound, as Whisper invents words for long silence."""
    starts = np.arange(0, len(samples), _FRAME_SAMPLES)
    if not len(starts):
        return samples
    lengths = np.diff(starts, append=len(samples))
    rms = np.sqrt(np.add.reduceat(samples**2, starts) / lengths)
    if len(rms) > _STEADY_FRAMES and rms.max() < _STEADY_RATIO * np.quantile(rms, 0.1):
        return samples[:0]  # Hiss or hum, however loud: speech is never this even.
    # In a very quiet recording, speech is what stands out from the background.
    sounding = rms > min(_QUIET_RMS, max(3 * np.quantile(rms, 0.1), 1e-4))
    near_sound = np.convolve(sounding, np.ones(2 * _KEPT_QUIET_FRAMES + 1)) > 0
    return samples[np.repeat(near_sound[_KEPT_QUIET_FRAMES:-_KEPT_QUIET_FRAMES], lengths)]


class Transcriber:
    """Loads on first use. Safe to call from several threads, which then take turns."""

    def __init__(self, model: str, language: str | None, context: StageContext) -> None:
        self._name, self._language, self._context = model, language, context
        self._device = torch.device(context.device)
        self._lock = threading.Lock()
        self._model: Any = None

    def _load(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        folder = model_folder(self._name, ["*.json", "*.txt", "model*.safetensors"])
        self._processor = WhisperProcessor.from_pretrained(folder)
        model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(self._device)

    def transcribe(self, audio: Audio, check_wanted: Callable[[], None]) -> str:
        """`check_wanted` is called between the model's steps, and may raise to stop it."""
        samples = without_silence(audio.resampled(_SAMPLE_RATE))
        return self._recognise(samples, check_wanted) if len(samples) else ""

    def _recognise(self, samples: np.ndarray, check_wanted: Callable[[], None]) -> str:
        def between_steps(*_: Any) -> None:
            check_wanted()
            self._context.share_cores()

        with self._context.idle():
            self._lock.acquire()
        try:
            if self._model is None:
                self._load()
            with self._model.get_decoder().register_forward_pre_hook(between_steps):
                between_steps()
                return self._generate(samples)
        finally:
            self._lock.release()

    @torch.inference_mode()
    def _generate(self, samples: np.ndarray) -> str:
        # Past one window, Whisper moves on from the last timestamp, so no word is cut in two.
        long_form = len(samples) > _WINDOW_SAMPLES
        inputs = self._processor.feature_extractor(
            samples,
            sampling_rate=_SAMPLE_RATE,
            truncation=False,
            padding="longest" if long_form else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        multilingual = self._model.generation_config.to_dict().get("is_multilingual")
        options = {"task": "transcribe", "language": self._language} if multilingual else {}
        token_ids = self._model.generate(
            **inputs.to(self._device), return_timestamps=long_form, **options
        )
        return self._processor.batch_decode(token_ids, skip_special_tokens=True)[0].strip()
