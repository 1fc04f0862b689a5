"""From a request to a sequence for the engine. Every check comes before any model runs."""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from omni_runtime.engine.engine import Engine
from omni_runtime.engine.sequence import Sequence
from omni_runtime.media import Audio
from omni_runtime.stage import Chunk, InputError, Prompt, Request, SamplingParams

from .family import Family, MediaItem, ModelInput
from .media_cache import Entry, MediaCache, content_key
from .prompt_reader import PromptReader
from .whisper import Language, Transcriber, find_language, windows

# No ordinary text comes near this. Past it, the refusal does not wait for the tokenizer.
_MAX_CHARACTERS_PER_TOKEN = 64
_READ_ALOUD = "Read this aloud, word for word, and say nothing else:\n"
_WRITE_DOWN = "Transcribe the {}speech in this clip. Reply with its exact words and nothing else."


class Intake:
    def __init__(
        self,
        family: Family,
        engine: Engine,
        reader: PromptReader,
        transcriber: Transcriber,
        cache: MediaCache,
    ) -> None:
        self._family, self._engine, self._reader = family, engine, reader
        self._transcriber, self._cache = transcriber, cache

    def take(self, request: Request, prompt: Prompt) -> Sequence | Chunk:
        """A chunk is the whole reply, where that is known without the decoder."""
        if prompt.task == "speak":
            return self._recital(request, prompt)
        if prompt.task == "transcribe":
            return self._dictation(request, prompt)
        return self._sequence(request, prompt)

    def _recital(self, request: Request, prompt: Prompt) -> Sequence | Chunk:
        """A talker that reads hidden states gets those of a reply that is forced to be the text."""
        text = prompt.text or ""
        if not (request.has_consumer and self._family.has_hand_over):
            token_ids = self._reader.plain_tokens(text)
            return Chunk(request.request_id, text, prompt_token_ids=token_ids, finish_reason="stop")
        # The caller's limits and stops would cut it short. A replay forces the same tokens anyway.
        request = replace(request, sampling=SamplingParams(temperature=0))
        sequence = self._sequence(request, _user_turn(prompt, _READ_ALOUD + text))
        reply = [*self._reader.plain_tokens(text), min(self._family.eos_token_ids)]
        if (length := len(sequence.token_ids) + len(reply)) > self._engine.max_model_len:
            raise InputError(
                f"to speak this text takes {length} tokens, and the context has "
                f"{self._engine.max_model_len}; send it in parts"
            )
        self._engine.check_token_ids("the text", reply)
        sequence.forced_ids = deque(reply)
        return sequence

    def _dictation(self, request: Request, prompt: Prompt) -> Sequence | Chunk:
        language = find_language(prompt.language) if prompt.language else None
        if self._reader.needs_transcripts(prompt):
            text = self._transcribe(request, prompt.media["audio"][0], language)
            return Chunk(request.request_id, text, finish_reason="stop")
        instruction = _WRITE_DOWN.format(f"{language.name} " if language else "")
        return self._sequence(request, _user_turn(prompt, instruction))

    def _sequence(self, request: Request, prompt: Prompt) -> Sequence:
        check_wanted = partial(_check_wanted, request)
        self._engine.check_sampling(request.sampling)
        self._engine.check_token_ids("the prompt", prompt.token_ids or [], is_input=True)
        banned = self._banned_phrases(request.sampling.bad_words)
        read = partial(self._reader.verbatim, prompt, request.has_consumer)
        unheard = read(lambda _: "")
        entries = self._prepare_items(prompt)
        model_input = self._assemble(unheard, entries)
        if self._reader.needs_transcripts(prompt):
            transcribe = partial(self._transcribe, request, context=self._engine.max_model_len)
            model_input = self._assemble(read(transcribe), entries)
        by_item = {entry.item: entry for of_kind in entries.values() for entry in of_kind}
        rows = [self._cache.encode(by_item[item], check_wanted) for item, _ in model_input.placed]
        sequence = Sequence(
            request.request_id,
            request.sampling,
            list(model_input.token_ids),
            eos_token_ids=self._family.eos_token_ids,
            banned_phrases=banned,
            closing_token_ids=self._family.text_end_token_ids,
            forced_ids=deque(request.forced_draws),
            cache_salt=prompt.cache_salt,
        )
        self._family.attach(sequence, model_input, rows)
        self._engine.scheduler.prepare(sequence)
        return sequence

    def _prepare_items(self, prompt: Prompt) -> dict[str, list[Entry]]:
        entries: dict[str, list[Entry]] = {kind: [] for kind in self._family.markers}
        num_rows = 0
        for kind in entries:
            for index, content in enumerate(prompt.media.get(kind, ())):
                try:
                    entries[kind].append(self._prepare_item(kind, content, prompt))
                except InputError as error:
                    raise InputError(f"{kind} {index}: {error}") from error
                num_rows += entries[kind][-1].item.num_rows
                if num_rows >= self._engine.max_model_len:
                    raise InputError(
                        f"up to {kind} {index}, the media take {num_rows} tokens, which leaves no "
                        f"room in a context of {self._engine.max_model_len}"
                    )
        return entries

    def _prepare_item(self, kind: str, content: Any, prompt: Prompt) -> Entry:
        options = self._family.item_options(kind, prompt)
        make = partial(self._family.prepare_item, kind, content, options)
        return self._cache.prepare(content_key(content, kind, options, prompt.cache_salt), make)

    def _assemble(self, prompt: Prompt, entries: dict[str, list[Entry]]) -> ModelInput:
        if len(prompt.text or "") > _MAX_CHARACTERS_PER_TOKEN * self._engine.max_model_len:
            raise InputError(
                f"the prompt has {len(prompt.text or ''):,} characters, far too many for a "
                f"context of {self._engine.max_model_len} tokens"
            )
        items = {kind: [entry.item for entry in of_kind] for kind, of_kind in entries.items()}
        model_input = self._family.assemble(prompt, items)
        self._engine.check_length(len(model_input.token_ids))
        return model_input

    def _transcribe(
        self,
        request: Request,
        clip: Audio,
        language: Language | None = None,
        context: float = math.inf,
    ) -> str:
        check_wanted = partial(_check_wanted, request)

        def transcript() -> MediaItem:
            heard, num_tokens = [], 0
            for window in windows(clip):
                with self._cache.turn(check_wanted):
                    heard.append(self._transcriber.recognise(window, language))
                num_tokens += len(self._family.tokenise(heard[-1]))
                if num_tokens >= context:
                    raise InputError(
                        f"the words of a clip take more than the context of {context} tokens"
                    )
            return MediaItem(" ".join(filter(None, heard)), 0, [])

        salt = request.prompt and request.prompt.cache_salt
        entry = self._cache.prepare(content_key(clip, "transcript", language, salt), transcript)
        self._cache.encode(entry, check_wanted)
        return entry.item.text

    def _banned_phrases(self, words: list[str]) -> list[list[int]]:
        """Each word's tokens, at the start of a text and after a space."""
        phrases = []
        for word in words:
            bare, spaced = (self._family.tokenise(lead + word.strip()) for lead in ("", " "))
            if not bare:
                raise InputError(f"bad_words holds {word!r}, which has no tokens")
            self._engine.check_token_ids("bad_words", bare)
            phrases += [bare, spaced]
        return phrases


def _check_wanted(request: Request) -> None:
    if request.is_dropped():
        raise InputError("the request was aborted")


def _user_turn(prompt: Prompt, text: str) -> Prompt:
    parts = [*({"type": kind} for kind in prompt.media), {"type": "text", "text": text}]
    return replace(prompt, text=None, messages=[{"role": "user", "content": parts}], task="reply")
