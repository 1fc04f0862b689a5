"""What a reply may consist of: the grammar that keeps it so, and the parser that sorts it."""

from functools import partial

from omni_runtime.engine.sampling.grammar import rule_for
from omni_runtime.stage import InputError, Prompt, SamplingParams

from ..families.family import Family
from .tools.call_grammar import CallGrammar
from .tools.dialect import Dialect
from .tools.history import has_calls
from .tools.parser import ReplyParser
from .tools.tags import END_THINK, THINK


class AnswerForm:
    def __init__(self, family: Family, dialect: Dialect) -> None:
        self._family, self._form, self._tags = family, dialect.form, dialect.tags
        self._calls = CallGrammar(dialect.form, dialect.tags)

    def lark(self, prompt: Prompt, params: SamplingParams, token_ids: list[int]) -> str | None:
        """None if the reply is free."""
        tools, salt = prompt.tools, prompt.cache_salt
        data = params.structured_outputs and rule_for(params.structured_outputs)
        is_exact = bool(data or (tools and tools.required))
        if tools and tools.allowed:
            if not params.detokenize:
                raise InputError("tools need detokenize=True")
            if tools.required:
                answer = self._calls.only_calls(tools, salt)
            elif data:
                answer = self._calls.calls_or(data, tools, salt)
            else:
                answer = self._calls.words_and_calls(tools, salt)
        elif data:
            answer = data
        elif has_calls(prompt.messages):  # The model would go on as the chat has shown it.
            answer = self._calls.only_words()
        else:
            return None
        return f"start: {self._opening(token_ids, is_exact)} answer\nanswer: {answer}"

    def _opening(self, prompt: list[int], is_exact: bool) -> str:
        """Reasoning is free. A chat template may have begun it, or have ruled it out."""
        if self._tags.may_reason(prompt):
            rest = rf"/(?s:.*)/ <[{self._tags.ids[END_THINK]}]> /\n{{0,2}}/"
            is_begun = self._tags.is_reasoning(prompt)
            return rest if is_begun else f"(<[{self._tags.ids[THINK]}]> {rest})?"
        return '" "' if is_exact and self._family.is_space_next(prompt) else ""

    def parser(
        self, prompt: Prompt, params: SamplingParams, token_ids: list[int], is_chat: bool
    ) -> ReplyParser:
        """The reply to a verbatim prompt stays as the model wrote it."""
        spell = partial(self._spelled, params.skip_special_tokens)
        parser = ReplyParser(self._tags, spell)
        if is_chat and params.detokenize and self._tags.may_reason(token_ids):
            parser.expect_reasoning(self._tags.is_reasoning(token_ids))
        if prompt.tools and prompt.tools.allowed:
            beside_data = params.structured_outputs is not None
            parser.expect_calls(self._form, prompt.tools, beside_data)
        return parser

    def _spelled(self, skips_special: bool, token: int) -> str:
        return self._family.tokenizer.decode([token], skips_special)
