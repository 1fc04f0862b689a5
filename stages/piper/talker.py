"""Piper's text encoder, duration model and flow: text in, latent speech frames out."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from pydantic import Field, PositiveInt

from omni_runtime.playback import Playback
from omni_runtime.stage import Chunk, Request, derive_seed

from ..speech.pieces import Segmenter
from ..speech.plain_words import english_prices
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
        self._english = config.espeak_voice.startswith("en")
        self._channels = graph.channels
        self.frame_seconds = graph.decoder_geometry()[0] / config.sample_rate
        scales = [
            config.noise_scale if settings.noise_scale is None else settings.noise_scale,
            config.length_scale / settings.speed,
            config.noise_w_scale if settings.noise_w_scale is None else settings.noise_w_scale,
        ]
        self._scales = np.array(scales, np.float32)
        self.latent_frames("Hello.", seed=0)  # Loads the phonemiser's tables.

    def phoneme_ids(self, text: str) -> list[int]:
        sentences = self._phonemiser.phonemize(english_prices(text) if self._english else text)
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
class _Text(Speech):
    half: TalkerHalf
    segmenter: Segmenter
    seed: int | None
    heard: deque[int]
    """In a replay: the lengths of the first pieces, whose frames the vocoder will not decode."""
    num_pieces: int = 0


class PiperTalker(PiperStage[TalkerHalf, _Text]):
    """Sends one chunk per piece of text, with its frames as the tensor `latent`.

    Its draws are the pieces' lengths in frames.
    """

    Settings = TalkerSettings
    settings: TalkerSettings

    def load_half(self, files: VoiceFiles) -> TalkerHalf:
        return TalkerHalf(files, self.settings)

    def check_voice(self, files: VoiceFiles) -> None:
        open_phonemiser(files)

    def add(self, request: Request, prepared: TalkerHalf) -> None:
        segmenter = Segmenter(self.settings.first_words)
        unneeded = int((request.seconds_heard - REPLAY_OVERLAP_S) / prepared.frame_seconds) - 1
        ends = zip(request.forced_draws, accumulate(request.forced_draws), strict=True)
        heard = deque(length for length, end in ends if end <= unneeded)
        playback = Playback(request.seconds_heard)
        speech = _Text(prepared, segmenter, request.sampling.seed, heard, playback=playback)
        self.speeches[request.request_id] = speech

    def receive(self, chunk: Chunk) -> None:
        speech = self.speeches[chunk.request_id]
        for piece in speech.segmenter.feed(chunk.text, chunk.last):
            if speech.heard:
                speech.jobs.append(partial(speech.half.blank_frames, speech.heard.popleft()))
            else:
                seed = derive_seed(speech.seed, speech.num_pieces)
                speech.jobs.append(partial(speech.half.latent_frames, piece, seed))
            speech.num_pieces += 1
        if chunk.last:
            speech.finish_reason = "stop"

    def to_chunk(self, request_id: str, speech: _Text, result: np.ndarray) -> tuple[Chunk, float]:
        seconds = result.shape[1] * speech.half.frame_seconds
        return Chunk(request_id, tensors={"latent": result}, draws=[result.shape[1]]), seconds
