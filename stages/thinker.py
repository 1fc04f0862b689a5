"""The thinker: a vision-language model on the shared engine, writing text."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import field_validator

from omni_runtime.engine.checkpoint import Checkpoint
from omni_runtime.engine.detokenizer import Detokenizer
from omni_runtime.engine.engine import Engine, StepResult
from omni_runtime.engine.sequence import Sequence
from omni_runtime.engine.settings import EngineSettings
from omni_runtime.stage import (
    Chunk,
    ConfigError,
    InputError,
    Logprob,
    Prompt,
    Request,
    SamplingParams,
    Stage,
    StageContext,
)

from .family import find_family
from .prompt_reader import PromptReader
from .whisper import Transcriber


class ThinkerSettings(EngineSettings):
    mm_processor_kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    asr_model: str = "openai/whisper-base"
    asr_language: str | None = None
    audio_template: str = 'Audio transcript: "{transcript}"\n'

    @field_validator("audio_template")
    @classmethod
    def _has_transcript(cls, template: str) -> str:
        if "{transcript}" not in template:
            raise ValueError("it must hold {transcript}")
        return template


@dataclass
class _Reply:
    sequence: Sequence
    detokenizer: Detokenizer
    prompt_logprobs: list[dict[int, Logprob] | None]


class Thinker(Stage):
    Settings = ThinkerSettings
    settings: ThinkerSettings

    def __init__(self, settings: ThinkerSettings, context: StageContext) -> None:
        super().__init__(settings, context)
        if context.model is None:
            raise ConfigError("it has no 'model'")
        _quieten_transformers()
        checkpoint, device = Checkpoint(context.model), torch.device(context.device)
        family_class = find_family(_read_json(checkpoint, "config.json").get("model_type", ""))
        self._family = family_class(
            checkpoint, checkpoint.choose_dtype(settings.dtype, device), device
        )
        self._family.tokenizer.no_truncation()
        self._family.tokenizer.no_padding()
        self._eos_token_ids = _eos_token_ids(checkpoint)
        self._engine = Engine(self._family.decoder, settings, context.gpu_memory_utilization)
        transcriber = Transcriber(settings.asr_model, settings.asr_language, device)
        self._reader = PromptReader(self._family, transcriber.transcribe, settings.audio_template)
        self._replies: dict[str, _Reply] = {}
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile the chat template and the first kernels now, not in a user's first request."""
        self._reader.verbatim(Prompt(text="", bare=True))
        request = Request("warm-up", SamplingParams(max_tokens=2), Prompt(token_ids=[0]))
        self.add(request, self.prepare(request))
        while self.has_work():
            self.step()

    def prepare(self, request: Request) -> Sequence:
        if request.prompt is None:
            raise ConfigError("the thinker must be stage 0")
        options = self.settings.mm_processor_kwargs | request.prompt.processor_kwargs
        prompt = self._reader.verbatim(replace(request.prompt, processor_kwargs=options))
        model_input = self._family.process(prompt)
        self._engine.check_length(len(model_input.token_ids))
        embeddings = []
        for piece in model_input.encode_media():
            embeddings.append(piece)
            self.context.share_cores()
        return Sequence(
            request.request_id,
            request.sampling,
            list(model_input.token_ids),
            embeddings,
            self._eos_token_ids,
            self._banned_phrases(request.sampling.bad_words),
        )

    def _banned_phrases(self, words: list[str]) -> list[list[int]]:
        """Each word's tokens, at the start of a text and after a space."""
        phrases = []
        for word in words:
            bare, spaced = (
                self._family.tokenizer.encode(lead + word.strip(), add_special_tokens=False).ids
                for lead in ("", " ")
            )
            if not bare:
                raise InputError(f"bad_words holds {word!r}, which has no tokens")
            phrases += [bare, spaced]
        return phrases

    def add(self, request: Request, prepared: Sequence) -> None:
        self._engine.add(prepared)
        detokenizer = Detokenizer(self._family.tokenizer.decode, request.sampling)
        self._replies[request.request_id] = _Reply(prepared, detokenizer, [None])

    def has_work(self) -> bool:
        return self._engine.has_work()

    def step(self) -> list[Chunk]:
        chunks = []
        for result in self._engine.step():
            reply = self._replies[result.request_id]
            reply.prompt_logprobs += map(self._spelled, result.prompt_logprobs)
            if result.token_id is not None:
                chunks.append(self._chunk(reply, result, result.token_id))
                if chunks[-1].last:
                    self.drop(result.request_id)
        return chunks

    def _chunk(self, reply: _Reply, result: StepResult, token: int) -> Chunk:
        sequence, params = reply.sequence, reply.sequence.sampling
        chunk = Chunk(result.request_id, token_ids=[token], finish_reason=result.finish_reason)
        if sequence.num_sampled == 1:
            chunk.prompt_token_ids = sequence.token_ids[: sequence.prompt_length]
            if params.prompt_logprobs is not None:
                chunk.prompt_logprobs = reply.prompt_logprobs
        if result.logprobs is not None:
            chunk.logprobs = [self._spelled(result.logprobs)]
        is_stop_token = result.finish_reason == "stop"
        if is_stop_token and token in params.stop_token_ids:
            chunk.stop_reason = token
        if params.detokenize and (not is_stop_token or params.include_stop_str_in_output):
            chunk.text = reply.detokenizer.push(token)
        if reply.detokenizer.stop_string is not None:
            chunk.finish_reason, chunk.stop_reason = "stop", reply.detokenizer.stop_string
        if chunk.last:
            chunk.text += reply.detokenizer.flush()
        return chunk

    def _spelled(self, entries: dict[int, Logprob]) -> dict[int, Logprob]:
        for token, entry in entries.items():
            entry.decoded_token = self._family.tokenizer.decode([token], False)
        return entries

    def drop(self, request_id: str) -> None:
        self._engine.drop(request_id)
        self._replies.pop(request_id, None)

    def num_waiting(self) -> int:
        return len(self._engine.scheduler.waiting)


def _read_json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    path = checkpoint.folder / name
    return json.loads(path.read_bytes()) if path.exists() else {}


def _eos_token_ids(checkpoint: Checkpoint) -> frozenset[int]:
    config = _read_json(checkpoint, "config.json")
    generation = _read_json(checkpoint, "generation_config.json")
    for source in (generation, config, config.get("text_config", {})):
        if (ids := source.get("eos_token_id")) is not None:
            return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()


def _quieten_transformers() -> None:
    """Its notices about configs, and its loading bars, are nothing that a user can act on."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
