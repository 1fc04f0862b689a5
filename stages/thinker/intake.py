"""From a request to a sequence for the engine. Every check comes before any model runs."""

import functools
from collections import deque
from contextlib import suppress
from dataclasses import replace

from omni_runtime.engine.engine import Engine
from omni_runtime.engine.sampling.grammar import Grammar, Grammars
from omni_runtime.engine.sampling.json_penalty import JsonPenalty
from omni_runtime.engine.sampling.loop_penalty import LoopPenalty
from omni_runtime.engine.sampling.loops import LoopWatch
from omni_runtime.request.media_keys import MediaMissingError, keyed
from omni_runtime.stage import Chunk, InputError, Prompt, Request, SamplingParams

from ..families.family import Family, ModelInput
from ..whisper.languages import find_language
from .answer_form import AnswerForm
from .layout import Layout
from .media_cache import MediaCache
from .prompt_reader import PromptReader
from .reply import ReplySequence

_MOST_TOKENS_A_SECOND = 10
_READ_ALOUD = "Read this aloud, word for word, and say nothing else:\n"
_WRITE_DOWN = "Transcribe the {}speech in this clip. Reply with its exact words and nothing else."
_TRANSLATE = "Translate the {}speech in this clip into English. Reply with nothing else."
_HINT = "\nIt may hold these names and spellings: "


class Intake:
    def __init__(
        self,
        family: Family,
        engine: Engine,
        reader: PromptReader,
        form: AnswerForm,
        cache: MediaCache,
    ) -> None:
        self._family, self._engine, self._reader, self._cache = family, engine, reader, cache
        self._form, self._spell = form, functools.cache(family.spell)
        vocab_size = family.decoder.config.vocab_size
        self._grammars = Grammars(family.tokenizer, vocab_size, family.eos_token_ids)

    def take(self, request: Request, prompt: Prompt) -> ReplySequence | Chunk:
        """A chunk is the whole reply, where that is known without the decoder."""
        media = {
            kind: [keyed(item, prompt.cache_salt) for item in items]
            for kind, items in prompt.media.items()
        }
        prompt = replace(prompt, media=media)
        if prompt.task == "speak":
            return self._recital(request, prompt)
        if prompt.task == "transcribe":
            return self._dictation(request, prompt)
        if prompt.task == "check":
            with suppress(MediaMissingError):
                self._grammar(request, prompt, self._laid_out(request, prompt)[1].token_ids)
            return Chunk(request.request_id, finish_reason="stop")
        return self._free_reply(request, prompt)

    def _recital(self, request: Request, prompt: Prompt) -> ReplySequence | Chunk:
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

    def _dictation(self, request: Request, prompt: Prompt) -> ReplySequence:
        """For a model that hears by itself."""
        language = find_language(prompt.language)
        wording = _TRANSLATE if prompt.translate else _WRITE_DOWN
        instruction = wording.format(f"{language.name} " if language else "")
        instruction += f"{_HINT}{prompt.hint}" if prompt.hint else ""
        clip = prompt.media["audio"][0].content  # A speaker may say the same again and again.
        most_said = int(_MOST_TOKENS_A_SECOND * len(clip.samples) / clip.sample_rate)
        # A deploy file's form is meant for replies.
        sampling = request.sampling.model_copy(update={"structured_outputs": None})
        request = replace(request, sampling=sampling)
        return self._free_reply(request, _user_turn(prompt, instruction), most_said)

    def _free_reply(self, request: Request, prompt: Prompt, unwatched: int = 0) -> ReplySequence:
        """The model chooses its words, so it may loop. Its first tokens may go `unwatched`."""
        sequence, params = self._sequence(request, prompt), request.sampling
        given, ends = sequence.token_ids, frozenset[int]()
        grammar = sequence.grammar
        if not params.ignore_eos:
            ends = sequence.eos_token_ids
        if not params.ignore_eos and not (grammar and grammar.demands_repeats):
            sequence.loop_watch = LoopWatch(given, self._spell, max(params.min_tokens, unwatched))
        usual = self._family.usual_loop_penalty
        if strength := usual if params.loop_penalty is None else params.loop_penalty:
            has_media = bool(sequence.embeddings or sequence.cross_states)
            sequence.loop_penalty = prose = LoopPenalty(
                strength, given, self._spell, ends, has_media
            )
            if grammar and grammar.has_json:
                sequence.loop_penalty = JsonPenalty(
                    strength, prose, grammar.vocabulary, given, grammar.lark
                )
        return sequence

    def _laid_out(self, request: Request, prompt: Prompt) -> tuple[Layout, ModelInput]:
        self._engine.check_sampling(request.sampling)
        self._engine.check_token_ids("the prompt", prompt.token_ids or [], is_input=True)
        verbatim = self._reader.verbatim(prompt, request.has_consumer)
        layout = Layout(self._family, self._engine, self._cache, prompt, request)
        return layout, layout.fit(verbatim)

    def _sequence(self, request: Request, prompt: Prompt) -> ReplySequence:
        banned = self._banned_phrases(request.sampling.bad_words)
        layout, model_input = self._laid_out(request, prompt)
        grammar = self._grammar(request, prompt, model_input.token_ids)
        rows = [layout.encode(item) for item, _ in model_input.placed]
        is_chat = self._reader.is_chat(prompt)
        sequence = ReplySequence(
            request.request_id,
            request.sampling,
            list(model_input.token_ids),
            eos_token_ids=self._family.eos_token_ids,
            banned_phrases=banned,
            grammar=grammar,
            parser=self._form.parser(prompt, request.sampling, model_input.token_ids, is_chat),
            closing_token_ids=self._family.text_end_token_ids,
            forced_ids=deque(request.forced_draws),
            is_replay=bool(request.forced_draws),
            cache_salt=prompt.cache_salt,
        )
        self._family.attach(sequence, model_input, rows)
        self._engine.scheduler.prepare(sequence)
        return sequence

    def _grammar(self, request: Request, prompt: Prompt, token_ids: list[int]) -> Grammar | None:
        lark = self._form.lark(prompt, request.sampling, token_ids)
        return None if lark is None else self._grammars.compile(lark, prompt.cache_salt)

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


def _user_turn(prompt: Prompt, text: str) -> Prompt:
    parts = [*({"type": kind} for kind in prompt.media), {"type": "text", "text": text}]
    return replace(prompt, text=None, messages=[{"role": "user", "content": parts}], task="reply")
