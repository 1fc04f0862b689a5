"""Qwen2.5-Omni's talker: each step reads one of the thinker's rows, and says one speech code."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from omni_runtime.engine.engine import Engine
from omni_runtime.engine.loading.checkpoint import open_weights
from omni_runtime.engine.model.decoder import Decoder
from omni_runtime.engine.sequence import Sequence
from omni_runtime.engine.settings import EngineSettings
from omni_runtime.stage import Chunk, InputError, Request, Stage, StageContext

from ..speech.pieces import ENDED_EARLY
from .speakers import Speaker, Speakers, speech_files

# There are 50 codes to a second, and speech takes about 16 for each token of text.
_CODES_PER_TOKEN, _MIN_CODES = 40, 512
_CODES_PER_CHUNK = 4
_QUEUED_ROWS = 256


class TalkerSettings(EngineSettings):
    voice: str | None = None


@dataclass
class _Speech:
    request: Request
    speaker: Speaker
    prompt: dict[str, Any] = field(default_factory=dict)
    """The thinker's first tensors."""
    sequence: Sequence | None = None
    unsent: list[int] = field(default_factory=list)
    """Every draw, whether it has a sound or not."""
    num_text_rows: float = math.inf
    """After the first; known once the text has ended."""

    @property
    def has_unread_text(self) -> bool:
        """Each code but the last was read back with one row of the text."""
        return self.sequence is not None and self.sequence.num_sampled <= self.num_text_rows


class QwenOmniTalker(Stage):
    Settings = TalkerSettings

    def __init__(self, settings: TalkerSettings, context: StageContext) -> None:
        from ..families.base import read_config
        from ..families.text_config import with_three_axes

        super().__init__(settings, context)
        (model, folder), device = speech_files(context), torch.device(context.device)
        self._speakers, whole = Speakers(folder, settings.voice), read_config(folder)
        self._config = config = whole.talker_config
        decoder_config = with_three_axes(config)
        weights = open_weights(
            model, settings.load_format, ("talker.",), quantization=settings.quantization
        )
        dtype = weights.choose_dtype(settings.dtype, device, decoder_config.num_parameters)

        def read(name: str, *shape: int) -> torch.Tensor:
            return weights.read(f"talker.{name}", shape, dtype, device)

        # The input is projected after code and text are added, so each can be projected alone.
        self._projection = read(
            "thinker_to_talker_proj.weight", config.hidden_size, config.embedding_size
        )
        self._bias = read("thinker_to_talker_proj.bias", config.hidden_size)
        codes = read("model.embed_tokens.weight", config.vocab_size, config.embedding_size)
        table = F.linear(codes, self._projection, self._bias)
        head = "talker.codec_head.weight"
        self._decoder = Decoder(
            decoder_config, weights, dtype, device, "talker.model.", head, table
        )
        weights.check_all_read()
        self._engine = Engine(self._decoder, settings, context.gpu_memory_utilization)
        self._ends = frozenset([config.tts_codec_pad_token_id, config.tts_codec_end_token_id])
        soundless = range(whole.token2wav_config.dit_config.num_embeds + 1, config.vocab_size)
        self._banned = [
            [code] for code in {config.tts_codec_start_token_id, *soundless} - self._ends
        ]
        self._speeches: dict[str, _Speech] = {}
        self._silent: list[str] = []

    def prepare(self, request: Request) -> Speaker:
        self._engine.check_sampling(request.sampling)
        return self._speakers.find(request.voice)

    def add(self, request: Request, prepared: Speaker) -> None:
        self._speeches[request.request_id] = _Speech(request, prepared)

    def _projected(self, rows: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return F.linear(rows.to(self._projection), self._projection, bias)

    def _cue(self, speech: _Speech, token_id: int) -> torch.Tensor:
        return self._projected(
            speech.prompt["cues"][speech.prompt["cue_ids"].tolist().index(token_id)]
        )

    def receive(self, chunk: Chunk) -> None:
        speech = self._speeches[chunk.request_id]
        if "prompt" in chunk.tensors:
            speech.prompt = dict(chunk.tensors)
            if (length := len(speech.prompt["prompt"])) + 2 >= self._engine.max_model_len:
                raise InputError(
                    f"the prompt takes {length} tokens, which leaves no room for speech in the "
                    f"talker's context of {self._engine.max_model_len}; ask for text alone"
                )
        rows = list(self._projected(chunk.tensors["reply"])) if "reply" in chunk.tensors else []
        if rows and speech.sequence is None:
            speech.sequence = self._start(speech, rows.pop(0))
        if (sequence := speech.sequence) is None or sequence.added_rows is None:
            self._silent += [chunk.request_id] * chunk.last
            return
        sequence.added_rows += rows
        if chunk.last:
            speech.num_text_rows = len(sequence.added_rows)
            if sequence.sampling.max_tokens is None:
                budget = max(_MIN_CODES, _CODES_PER_TOKEN * len(sequence.added_rows))
                sequence.sampling.max_tokens = sequence.sampling.min_tokens + budget
            cues = (self._config.tts_text_end_token_id, self._config.tts_text_pad_token_id)
            sequence.added_rows += [self._cue(speech, token_id) for token_id in cues]
            sequence.last_row_repeats = True

    def _start(self, speech: _Speech, first_row: torch.Tensor) -> Sequence:
        config, prompt = self._config, self._projected(speech.prompt.pop("prompt"), self._bias)
        opening = [config.tts_codec_pad_token_id, config.tts_codec_start_token_id]
        rows = torch.stack([self._cue(speech, speech.speaker.token_id), first_row])
        rows += self._decoder.embed(torch.tensor(opening, device=rows.device))
        sequence = Sequence(
            speech.request.request_id,
            speech.request.sampling.model_copy(update={"logprobs": None, "prompt_logprobs": None}),
            [config.tts_codec_mask_token_id] * len(prompt) + opening,
            [(0, prompt), (len(prompt), rows)],
            self._ends,
            self._banned,
            added_rows=[],
            forced_ids=deque(speech.request.forced_draws),
        )
        positions = speech.prompt["positions"]
        following = positions[-1].max() + torch.tensor([[1], [2]]).expand(2, 3)
        sequence.set_positions(torch.cat([positions, following]))
        self._engine.add(sequence)
        return sequence

    def has_work(self) -> bool:
        return self._engine.has_work() or bool(self._silent)

    def step(self) -> list[Chunk]:
        chunks, self._silent = [Chunk(name, finish_reason="stop") for name in self._silent], []
        for result in self._engine.step():
            speech, code = self._speeches[result.request_id], result.token_id
            self.context.note(result.request_id, result.activity)
            if code is not None:
                speech.unsent.append(code)
            if result.finish_reason or len(speech.unsent) == _CODES_PER_CHUNK:
                chunks.append(self._chunk(speech, result.finish_reason))
        for chunk in chunks:
            if chunk.last:
                self.drop(chunk.request_id)
        return chunks

    def _chunk(self, speech: _Speech, finish_reason: str | None) -> Chunk:
        draws, speech.unsent = speech.unsent, []
        spoken = draws[:-1] if finish_reason == "stop" else draws
        codes = [code for code in spoken if code not in self._ends]
        request_id = speech.request.request_id
        chunk = Chunk(request_id, token_ids=codes, finish_reason=finish_reason, draws=draws)
        if finish_reason == "stop" and speech.has_unread_text:
            chunk.finish_reason, chunk.stop_reason = "length", ENDED_EARLY
        return chunk

    def is_full(self, request_id: str) -> bool:
        if (sequence := self._speeches[request_id].sequence) is None:
            return False
        num_spoken = sequence.num_sampled - sequence.num_unannounced
        return len(sequence.added_rows or ()) - num_spoken >= _QUEUED_ROWS

    def hold(self, request_id: str, held: bool) -> None:
        self._engine.hold(request_id, held)

    def drop(self, request_id: str) -> None:
        self._engine.drop(request_id)
        self._speeches.pop(request_id, None)

    def num_waiting(self) -> int:
        return len(self._engine.scheduler.waiting)
