"""Whisper, as the ears of a model that has none."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from omni_runtime.engine.loading.checkpoint import shard_names
from omni_runtime.hub import Repository, read_json
from omni_runtime.media import Audio
from omni_runtime.stage import ConfigError, InputError, StageContext

DEFAULT_MODEL = "openai/whisper-base"

_SAMPLE_RATE = 16_000
_WINDOW_SAMPLES = 30 * _SAMPLE_RATE
_FRAME_SAMPLES = _SAMPLE_RATE // 10
_CUT_WITHIN_SAMPLES = 8 * _SAMPLE_RATE
_NO_SPEECH_ABOVE = 0.7
_QUIET_RMS = 0.002  # -54 dB
_KEPT_QUIET_FRAMES = 5
_STEADY_FRAMES, _STEADY_RATIO = 9, 1.25
_PROCESSOR_FILES = (
    ("preprocessor_config.json", "processor_config.json"),
    ("tokenizer.json", "vocab.json"),
)


def without_silence(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Keep half a second of quiet round each sound, as Whisper invents words for long silence.

    It comes in pieces, since a clip may be hours long, and a whole copy hundreds of megabytes.
    """
    if not len(samples):
        return
    mean = samples.mean(dtype=np.float32)
    pieces = np.split(samples, range(_WINDOW_SAMPLES, len(samples), _WINDOW_SAMPLES))
    rms = np.concatenate([_loudness(piece - mean) for piece in pieces])
    if len(rms) > _STEADY_FRAMES and rms.max() < _STEADY_RATIO * np.quantile(rms, 0.1):
        return  # Hiss or hum, however loud: speech is never this even.
    # In a very quiet recording, speech is what stands out from the background.
    sounding = rms > min(_QUIET_RMS, max(3 * np.quantile(rms, 0.1), 1e-4))
    near_sound = np.convolve(sounding, np.ones(2 * _KEPT_QUIET_FRAMES + 1)) > 0
    is_kept, step = near_sound[_KEPT_QUIET_FRAMES:], _WINDOW_SAMPLES // _FRAME_SAMPLES
    for number, piece in enumerate(pieces):
        mask = is_kept[number * step :][:step].repeat(_FRAME_SAMPLES)
        yield piece[mask[: len(piece)]] - mean


def _loudness(samples: np.ndarray) -> np.ndarray:
    starts = np.arange(0, len(samples), _FRAME_SAMPLES)
    return np.sqrt(np.add.reduceat(samples**2, starts) / np.diff(starts, append=len(samples)))


def windows(audio: Audio) -> Iterator[np.ndarray]:
    """What is worth hearing, in pieces that Whisper takes whole. Each ends at a quiet moment."""
    samples = np.zeros(0, np.float32)
    # A long clip comes at this rate and in half floats, and is not widened as a whole.
    whole = audio.samples if audio.sample_rate == _SAMPLE_RATE else audio.resampled(_SAMPLE_RATE)
    for piece in without_silence(whole):
        samples = np.concatenate([samples, piece])
        while len(samples) > _WINDOW_SAMPLES:
            late = samples[_WINDOW_SAMPLES - _CUT_WITHIN_SAMPLES : _WINDOW_SAMPLES]
            quietest = np.square(late).reshape(-1, _FRAME_SAMPLES).sum(1).argmin()
            cut = _WINDOW_SAMPLES - len(late) + int((quietest + 0.5) * _FRAME_SAMPLES)
            yield samples[:cut]
            samples = samples[cut:]
    if len(samples):
        yield samples


class Language(NamedTuple):
    code: str
    name: str


def find_language(given: str) -> Language:
    """By a code such as "de" or "pt-BR"."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    if (code := re.split("[-_]", given.lower())[0]) not in LANGUAGES:
        raise InputError(f"unknown language '{given[:100]}'; give a code such as 'en' or 'zh'")
    return Language(code, LANGUAGES[code].title())


def _language_setting(given: str) -> Language:
    """Also by its English name or its token, as transformers takes it."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    try:
        return find_language(TO_LANGUAGE_CODE.get(given.lower(), given.strip("<|>")))
    except InputError as error:
        raise ConfigError(f"asr_language: {error}") from None


def _knows(generation_config: dict[str, Any], language: Language) -> bool:
    return f"<|{language.code}|>" in (generation_config.get("lang_to_id") or ["<|en|>"])


def _check_checkpoint(model: Repository) -> None:
    """From its configs and the names of its files, so no weights are fetched."""
    if (kind := read_json(model.file("config.json")).get("model_type")) != "whisper":
        raise ConfigError(f"'{model.name}' has the model_type {kind!r}")
    shard_names(model)
    for either in _PROCESSOR_FILES:
        if not any(map(model.has, either)):
            raise ConfigError(f"'{model.name}' has no {either[0]}")
    if "no_timestamps_token_id" not in read_json(model.file("generation_config.json")):
        raise ConfigError(f"the generation_config.json of '{model.name}' lacks Whisper's tokens")


class Transcriber:
    """Checks its settings at once, and loads on first use. Not for several threads at once."""

    def __init__(self, model: str, language: str | None, context: StageContext) -> None:
        self._name, self._device = model, torch.device(context.device)
        self._open = partial(Repository, model, agree=context.agree_on_commit)
        self._language = _language_setting(language) if language else None
        self._model: Any = None
        repository = self._open()
        if model != DEFAULT_MODEL:  # So a program that sends no sound needs no hub for Whisper.
            try:
                _check_checkpoint(repository)
            except ConfigError as error:
                raise ConfigError(
                    f"asr_model must be a Whisper checkpoint in transformers' format, such as "
                    f"'{DEFAULT_MODEL}', but {error}"
                ) from error
        if (
            self._language
            and repository.is_at_hand("generation_config.json")
            and not _knows(read_json(repository.file("generation_config.json")), self._language)
        ):
            raise ConfigError(
                f"asr_language: the asr_model '{model}' does not know {self._language.name}; "
                "choose another model or language"
            )

    def _load(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        repository = self._open()
        repository.folder(["*.json", "*.txt"])
        folder = repository.folder_with(shard_names(repository))
        self._processor = WhisperProcessor.from_pretrained(folder)
        model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(self._device)

    @torch.inference_mode()
    def recognise(self, window: np.ndarray, language: Language | None = None) -> str:
        if self._model is None:
            self._load()
        settings = self._model.generation_config
        language = language or self._language
        if language and not _knows(settings.to_dict(), language):
            raise InputError(f"the asr_model does not know {language.name}")
        inputs = self._processor.feature_extractor(
            window, sampling_rate=_SAMPLE_RATE, return_tensors="pt"
        )
        encoded = self._model.get_encoder()(inputs["input_features"].to(self._device))
        start = torch.tensor([[settings.decoder_start_token_id]], device=self._device)
        first = self._model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0]
        # Its token for "no speech" comes just before the one for "no timestamps".
        if first.softmax(0)[settings.no_timestamps_token_id - 1] > _NO_SPEECH_ABOVE:
            return ""
        multilingual = settings.to_dict().get("is_multilingual")
        code = language.code if language else None
        options = {"task": "transcribe", "language": code} if multilingual else {}
        token_ids = self._model.generate(encoder_outputs=encoded, **options)
        return self._processor.batch_decode(token_ids, skip_special_tokens=True)[0].strip()
