"""Qwen2.5-Omni's Token2Wav: a DiT and BigVGAN, run on a window that slides over the codes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from pydantic import Field, PositiveInt

from omni_runtime.engine.loading.checkpoint import open_weights
from omni_runtime.engine.settings import EngineSettings, LoadFormat
from omni_runtime.playback import Playback
from omni_runtime.request.sampling_params import derive_seed
from omni_runtime.stage import SAMPLE_RATE, Chunk, Mark, Request, Stage, StageContext, StageSettings

from ..families.modules import empty_module, quieten_transformers, read_config
from .speakers import SPEECH_FILES, Speaker, Speakers

_GUIDANCE = 0.5
_MAX_WHOLE_CODES = 2048  # The DiT's mask grows with the square of the length.


class Token2WavSettings(StageSettings):
    load_format: LoadFormat = "auto"
    voice: str | None = None
    num_timesteps: int = Field(default=10, ge=2, le=100)
    first_chunk_blocks: PositiveInt = 2
    chunk_blocks: PositiveInt = 4
    whole_utterance: bool = False
    max_num_seqs: PositiveInt = 16


@dataclass(eq=False)
class _Stream:
    request_id: str
    speaker: Speaker
    seed: int | None
    playback: Playback
    codes: list[int] = field(default_factory=list)
    num_done: int = 0
    mel_before: torch.Tensor | None = None
    """The last frames that were heard, for the vocoder to go on from."""
    finish_reason: str | None = None
    marks: list[Mark] = field(default_factory=list)
    """They go with the next chunk."""


@dataclass(frozen=True)
class _Window:
    """The codes `start` to `end` are solved, to hear those from `stream.num_done` to `until`."""

    stream: _Stream
    start: int
    until: int
    end: int


def block_noise(seed: int | None, block: int, shape: tuple[int, int]) -> torch.Tensor:
    """A block starts from the same noise in each window that holds it."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(seed, block)))


class QwenOmniToken2Wav(Stage):
    Settings = Token2WavSettings
    settings: Token2WavSettings

    def __init__(self, settings: Token2WavSettings, context: StageContext) -> None:
        quieten_transformers()
        from transformers import Qwen2_5OmniToken2WavModel

        super().__init__(settings, context)
        folder, self._device = context.repository.folder(SPEECH_FILES), torch.device(context.device)
        self._speakers = Speakers(folder, settings.voice)
        config = read_config(folder).token2wav_config
        loading = EngineSettings(load_format=settings.load_format)
        weights = open_weights(context.repository, loading, ("token2wav.",))
        networks = empty_module(Qwen2_5OmniToken2WavModel, config, self._device)
        weights.fill(networks, "token2wav.", torch.float32, self._device)
        weights.check_all_read()
        self._dit, self._vocoder = networks.code2wav_dit_model, networks.code2wav_bigvgan_model
        self._config = config.dit_config
        self._block_codes = self._config.block_size // self._config.repeats
        self._frame_samples = math.prod(config.bigvgan_config.upsample_rates)
        self._streams: dict[str, _Stream] = {}

    def prepare(self, request: Request) -> Speaker:
        return self._speakers.find(request.voice)

    def add(self, request: Request, prepared: Speaker) -> None:
        playback = Playback(request.samples_delivered / SAMPLE_RATE)
        stream = _Stream(request.request_id, prepared, request.sampling.seed, playback)
        self._streams[request.request_id] = stream

    def receive(self, chunk: Chunk) -> None:
        stream = self._streams[chunk.request_id]
        stream.codes += chunk.token_ids
        code_samples = self._config.repeats * self._frame_samples
        for count, characters in chunk.tensors.get("marks", ()):
            stream.marks.append(Mark(int(count) * code_samples, int(characters)))
        stream.finish_reason = chunk.finish_reason

    def _next_window(self, stream: _Stream) -> _Window | None:
        """The DiT's layers look a few blocks back and ahead, and the window reaches as far."""
        settings, block, total = self.settings, self._block_codes, len(stream.codes)
        if settings.whole_utterance and total <= _MAX_WHOLE_CODES:
            return _Window(stream, 0, total, total) if stream.finish_reason else None
        start = max(0, stream.num_done - len(self._config.look_backward_layers) * block)
        blocks = settings.chunk_blocks if stream.num_done else settings.first_chunk_blocks
        until = stream.num_done + blocks * block
        end = until + max(1, len(self._config.look_ahead_layers)) * block
        if end <= total:
            return _Window(stream, start, until, end)
        return _Window(stream, start, total, total) if stream.finish_reason else None

    def _windows(self) -> list[_Window]:
        by_urgency = sorted(self._streams.values(), key=lambda stream: stream.playback.rank)
        return [window for window in map(self._next_window, by_urgency) if window]

    def is_full(self, request_id: str) -> bool:
        stream = self._streams[request_id]
        window = self._next_window(stream)
        return window is not None and len(stream.codes) >= window.end + self._block_codes

    def voices(self) -> list[str]:
        return self._speakers.names

    def has_work(self) -> bool:
        return bool(self._windows())

    def num_waiting(self) -> int:
        return max(0, len(self._windows()) - self.settings.max_num_seqs)

    @torch.inference_mode()
    def step(self) -> list[Chunk]:
        """Windows of one length and speaker share a batch, which needs no padding."""
        batches, chunks = defaultdict(list), []
        for window in self._windows()[: self.settings.max_num_seqs]:
            stream = window.stream
            if window.end:
                batches[window.end - window.start, id(stream.speaker)].append(window)
            else:
                chunks.append(Chunk(stream.request_id, finish_reason=stream.finish_reason))
        for batch in batches.values():
            chunks += map(self._hear, batch, self._solve(batch))
        for chunk in chunks:
            if chunk.last:
                self.drop(chunk.request_id)
        return chunks

    def _solve(self, windows: list[_Window]) -> torch.Tensor:
        """`[windows, frames, mels]`."""
        from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import RungeKutta4ODESolver

        codes = torch.tensor([w.stream.codes[w.start : w.end] for w in windows]).to(self._device)
        count, frames = len(windows), codes.shape[1] * self._config.repeats
        noise = torch.stack([self._noise(window)[:frames] for window in windows]).to(self._device)
        speaker = windows[0].stream.speaker
        embedding = speaker.embedding.to(self._device).view(1, 1, -1).expand(count, frames, -1)
        reference = speaker.reference_mel.to(self._device).expand(count, -1, -1)

        def velocity(time: torch.Tensor, mel: torch.Tensor) -> torch.Tensor:
            guided, free = self._dit(mel, reference, embedding, codes, time).chunk(2)
            return guided + (guided - free) * _GUIDANCE

        evenly = torch.linspace(0, 1, self.settings.num_timesteps, device=self._device)
        times = 1 - torch.cos(torch.pi / 2 * evenly)
        return RungeKutta4ODESolver(velocity, noise).integrate(times)[-1]

    def _noise(self, window: _Window) -> torch.Tensor:
        blocks = range(window.start // self._block_codes, -(-window.end // self._block_codes))
        shape = (self._config.block_size, self._config.mel_dim)
        return torch.cat([block_noise(window.stream.seed, block, shape) for block in blocks])

    def _hear(self, window: _Window, solved: torch.Tensor) -> Chunk:
        stream, repeats = window.stream, self._config.repeats
        new = solved[(stream.num_done - window.start) * repeats :]
        before = new[:0] if stream.mel_before is None else stream.mel_before
        mel = torch.cat([before, new])
        heard = len(before) + (window.until - stream.num_done) * repeats
        samples = self._vocoder(mel.T[None]).view(-1)
        codes = stream.codes[stream.num_done : window.until]
        stream.num_done, stream.mel_before = window.until, mel[:heard][-self._config.block_size :]
        audio = samples[len(before) * self._frame_samples : heard * self._frame_samples].numpy()
        stream.playback.add(len(audio) / SAMPLE_RATE)
        ending = stream.finish_reason if window.until == window.end else None
        marks, stream.marks = stream.marks, []
        return Chunk(stream.request_id, "", codes, audio, finish_reason=ending, marks=marks)

    def drop(self, request_id: str) -> None:
        self._streams.pop(request_id, None)
