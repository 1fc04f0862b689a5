"""Piper's text encoder, duration model and flow: text in, latent speech frames out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import Field, PositiveInt

from omni_runtime.playback import Playback
from omni_runtime.stage import Chunk, Request, StageContext, derive_seed

from ..speech.language import ENOUGH_CHARACTERS, LanguageGuesser
from ..speech.reading import words_to_say
from ..speech.segmenter import Segmenter
from .base import REPLAY_OVERLAP_S, PiperSettings, PiperStage, Speech
from .graph import VoiceGraph, open_session
from .phonemes import open_phonemiser
from .voices import VoiceFiles

# A phoneme id lasts two or three frames, so the noise seldom has to wrap round.
_NOISE_FRAMES_PER_ID = 4


class TalkerSettings(PiperSettings):
    first_words: PositiveInt = 4
    speed: float = Field(default=1.0, ge=0.25, le=4)
    noise_scale: float | None = Field(default=None, ge=0, le=2)
    noise_w_scale: float | None = Field(default=None, ge=0, le=2)


class TalkerHalf:
    def __init__(self, files: VoiceFiles, settings: TalkerSettings) -> None:
        self._phonemiser = open_phonemiser(files)
        config, graph = self._phonemiser.config, VoiceGraph(files)
        self._session = open_session(graph.talker())
        self.language = files.language
        self._channels = graph.channels
        self.frame_seconds = graph.decoder_geometry()[0] / config.sample_rate
        scales = [
            config.noise_scale if settings.noise_scale is None else settings.noise_scale,
            config.length_scale / settings.speed,
            config.noise_w_scale if settings.noise_w_scale is None else settings.noise_w_scale,
        ]
        self._scales = np.array(scales, np.float32)
        self.latent_frames("Hello, 1.", seed=0)  # Loads the phonemiser's tables and our patterns.

    def phoneme_ids(self, text: str) -> list[int]:
        words = words_to_say(text, self.language)
        sentences = self._phonemiser.phonemize(words) if words else []
        phonemes = [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]
        return self._phonemiser.phonemes_to_ids(phonemes) if phonemes else []

    def blank_frames(self, count: int) -> np.ndarray:
        return np.zeros((self._channels, count), np.float32)

    def latent_frames(self, text: str, seed: int) -> np.ndarray:
        """`[channels, frames]`."""
        if not (ids := self.phoneme_ids(text)):
            return self.blank_frames(0)
        normal = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": self._scales,
            "duration_noise": normal((1, 2, len(ids))),
            "latent_noise": normal((1, self._channels, _NOISE_FRAMES_PER_ID * len(ids))),
        }
        return self._session.run(None, inputs)[0][0]


@dataclass
class _Text(Speech[TalkerHalf]):
    half: TalkerHalf
    segmenter: Segmenter
    seed: int | None
    forced_lengths: deque[int]
    unneeded_s: float
    """In a replay: how much more speech the vocoder will not decode."""
    opening: str | None
    """The text by which the voice is chosen. None if the caller named one."""
    num_pieces: int = 0


class PiperTalker(PiperStage[TalkerHalf, _Text]):
    """Sends one chunk per piece of text, with its frames as the tensor `latent`.

    Where it chose a voice by language, the tensor `voice` has that voice's name in UTF-8.
    Its draws are the pieces' lengths in frames.
    """

    Settings = TalkerSettings
    settings: TalkerSettings

    def __init__(self, settings: TalkerSettings, context: StageContext) -> None:
        super().__init__(settings, context)
        self._guesser = LanguageGuesser(list(self.voice_by_language))

    def load_half(self, files: VoiceFiles) -> TalkerHalf:
        return TalkerHalf(files, self.settings)

    def check_voice(self, files: VoiceFiles) -> None:
        open_phonemiser(files)

    def add(self, request: Request, prepared: TalkerHalf) -> None:
        may_choose = request.voice is None and len(self.voice_by_language) > 1
        self.speeches[request.request_id] = _Text(
            prepared,
            Segmenter(self.settings.first_words),
            request.sampling.seed,
            deque(request.forced_draws),
            unneeded_s=request.seconds_heard - REPLAY_OVERLAP_S,
            opening="" if may_choose else None,
            playback=Playback(request.seconds_heard),
        )

    def receive(self, chunk: Chunk) -> None:
        speech = self.speeches[chunk.request_id]
        for piece in speech.segmenter.feed(chunk.text, chunk.last):
            if speech.opening is not None and len(speech.opening) < ENOUGH_CHARACTERS:
                speech.opening += f"{piece} "
                language = self._guesser.guess(speech.opening)
                speech.half = self.half_of(self.voice_by_language[language])
            speech.jobs.append((speech.half, self._job(speech, piece)))
            speech.num_pieces += 1
        if chunk.last:
            speech.finish_reason = "stop"

    def _job(self, speech: _Text, piece: str) -> Callable[[], np.ndarray]:
        half = speech.half
        if speech.forced_lengths:
            length = speech.forced_lengths.popleft()
            speech.unneeded_s -= length * half.frame_seconds
            if speech.unneeded_s >= half.frame_seconds:
                return partial(half.blank_frames, length)
        return partial(half.latent_frames, piece, derive_seed(speech.seed, speech.num_pieces))

    def to_chunk(
        self, request_id: str, half: TalkerHalf, result: np.ndarray
    ) -> tuple[Chunk, float]:
        tensors, length = {"latent": result}, result.shape[1]
        if self.speeches[request_id].opening is not None:
            name = self.voice_by_language[half.language]
            tensors["voice"] = np.frombuffer(name.encode(), np.uint8)
        return Chunk(request_id, tensors=tensors, draws=[length]), length * half.frame_seconds
