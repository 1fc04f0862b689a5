"""Whisper, as the ears of a model that has none."""

import threading
from typing import Any

import numpy as np
import torch

from omni_runtime.hub import model_folder
from omni_runtime.media import Audio

_SAMPLE_RATE = 16_000
_WINDOW_SAMPLES = 30 * _SAMPLE_RATE
_SILENCE_PEAK = 1e-4  # Whisper invents words for silence.


class Transcriber:
    """Loads on first use. Safe to call from several threads, which then take turns."""

    def __init__(self, model: str, language: str | None, device: torch.device) -> None:
        self._name, self._language, self._device = model, language, device
        self._lock = threading.Lock()
        self._model: Any = None

    def _load(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        folder = model_folder(self._name, ["*.json", "*.txt", "model*.safetensors"])
        self._processor = WhisperProcessor.from_pretrained(folder)
        model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(self._device)

    def transcribe(self, audio: Audio) -> str:
        samples = audio.resampled(_SAMPLE_RATE)
        if np.abs(samples).max(initial=0) < _SILENCE_PEAK:
            return ""
        return self._recognise(samples)

    def _recognise(self, samples: np.ndarray) -> str:
        # Past one window, Whisper moves on from the last timestamp, so no word is cut in two.
        long_form = len(samples) > _WINDOW_SAMPLES
        with self._lock, torch.inference_mode():
            if self._model is None:
                self._load()
            inputs = self._processor.feature_extractor(
                np.array(samples),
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
