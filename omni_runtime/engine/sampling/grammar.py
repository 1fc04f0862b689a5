"""Keeps a reply to a grammar, by a mask over each token that is drawn.

    lark = f"start: <tool_call> {json_rule(schema)} </tool_call>"
    sequence.grammar = grammars.compile(lark, cache_salt)

A grammar's state follows from the recorded tokens alone. So preemption, a step that is taken back
and a replay need no undoing.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError, naming
from ...request.structured_outputs import StructuredOutputsParams
from .json_schema import brief, json_rule, problem_of
from .vocabulary import Vocabulary

if TYPE_CHECKING:  # Only a process that constrains a reply needs them.
    from llguidance import LLMatcher
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_KEPT_GRAMMARS, _MASK_THREADS = 32, 4
_PATIENCE_S = 0.02
# They bound the work of a mask. These two are raised, for objects with many optional keys.
_LIMITS: dict[str, Any] = {"max_items_in_row": 10_000, "step_max_items": 200_000}
_LARGE_COUNT = re.compile(r'("min(Items|Length)": |\{)([5-9]|\d\d)')


def rule_for(form: StructuredOutputsParams) -> str:
    """The right-hand side of a Lark rule. Raises `InputError` if it cannot be kept to."""
    from llguidance import regex_to_lark

    with naming("structured_outputs"):
        if form.choice is not None:  # As one regex, since a rule has room for few alternatives.
            name, regex = "choice", "|".join(map(_literal, form.choice))
        elif form.regex is not None:
            name, regex = "regex", regex_to_lark(form.regex, "dw")
        else:
            return json_rule(form.json or {"type": "object"})
        if problem := problem_of(rule := f"/{regex or '()'}/"):
            raise InputError(f"'{name}': {problem}")
        return rule


def _literal(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9 ]", lambda found: f"\\U{ord(found[0]):08x}", text)


@dataclass(frozen=True)
class Mask:
    bits: np.ndarray
    """A bit for each token, from the lowest of the first byte on. It is set if it may come next."""

    def has(self, token: int) -> bool:
        return bool(self.bits[token >> 3] >> (token & 7) & 1)

    def within(self, tokens: Collection[int] | None) -> "Mask":
        """Like `without`, it gives way if no token would be left."""
        return self._narrowed(self._bits_of(tokens)) if tokens else self

    def without(self, tokens: Collection[int]) -> "Mask":
        return self._narrowed(~self._bits_of(tokens)) if tokens else self

    def plus(self, tokens: Collection[int]) -> "Mask":
        return Mask(self.bits | self._bits_of(tokens)) if tokens else self

    def _narrowed(self, kept: np.ndarray) -> "Mask":
        return Mask(bits) if (bits := self.bits & kept).any() else self

    def _bits_of(self, tokens: Collection[int]) -> np.ndarray:
        flags = np.zeros(8 * len(self.bits), bool)
        flags[[token for token in tokens if token < len(flags)]] = True
        return np.packbits(flags, bitorder="little")


class Grammar:
    """One reply's. Its masks are computed on other threads, while the model runs."""

    def __init__(
        self,
        lark: str,
        start: "LLMatcher",
        vocabulary: Vocabulary,
        pool: ThreadPoolExecutor,
        on_failure: Callable[[], object],
    ) -> None:
        self.lark = lark
        self._start, self._matcher = start.deep_copy(), start.deep_copy()
        self.vocabulary, self._pool, self._on_failure = vocabulary, pool, on_failure
        self._enders: set[int] = set()
        self._is_over = self._may_end = False
        self._num_read = 0
        self._next: Future[Mask] | None = None
        self._deadline = 0.0

    @property
    def has_json(self) -> bool:
        return "%json {" in self.lark

    @property
    def demands_repeats(self) -> bool:
        """Whether it may leave a reply no choice but to look like a loop."""
        return bool(_LARGE_COUNT.search(self.lark))

    def also_end_with(self, tokens: Set[int]) -> None:
        """Those that are special may come wherever the model's own end may."""
        size = len(self.vocabulary.tokens)
        self._enders |= {t for t in tokens if t < size and self.vocabulary.is_special(t)}

    def follow(self, reply: list[int]) -> Future[Mask]:
        """Begin the mask for the token after `reply`, unless it is under way."""
        if self._next is None or len(reply) > self._num_read:
            new, self._num_read = reply[self._num_read :], len(reply)
            self._next = self._pool.submit(self._advance, new, self._next)
            self._deadline = time.monotonic() + _PATIENCE_S
        return self._next

    def is_ready(self, reply: list[int], holds_up_others: bool) -> bool:
        """Waits for the mask, but for one that is late only if no other reply is waiting."""
        if not (mask := self.follow(reply)).done():
            wait([mask], self._deadline - time.monotonic() if holds_up_others else _PATIENCE_S)
        return mask.done()

    def is_whole(self, reply: list[int], cut_off: str = "") -> bool:
        """Whether the grammar accepts the reply, without the text that was `cut_off` its end."""
        spellings, tail = self.vocabulary.tokens, b""
        while reply and cut_off.encode() not in tail:
            reply, tail = reply[:-1], spellings[reply[-1]] + tail
        reply = [*reply, *self.vocabulary.longest_first(tail[: tail.rfind(cut_off.encode())])]
        if not cut_off and len(reply) == self._num_read and self._next and self._next.done():
            return self._may_end
        matcher = self._start.deep_copy()
        return self._read(matcher, reply) or matcher.is_accepting()

    def _read(self, matcher: "LLMatcher", tokens: list[int]) -> bool:
        """Returns whether one of them ended the reply's text."""
        for token in tokens:
            is_ender = token in self._enders and not matcher.validate_tokens([token])
            if (is_ender or token in self.vocabulary.eos_ids) and matcher.is_accepting():
                return True
            matcher.consume_token(token)
        return False

    def _advance(self, tokens: list[int], before: Future[Mask] | None) -> Mask:
        if before is not None:
            before.result()
        matcher = self._matcher
        self._is_over = self._is_over or self._read(matcher, tokens)
        mask = Mask(np.frombuffer(matcher.compute_bitmask(), np.uint8))
        self._may_end = self._is_over or matcher.is_accepting()
        if matcher.is_error():  # Its mask then holds only the end, and the reply is not whole.
            logger.warning("A reply is cut, as its grammar failed: %s", brief(matcher.get_error()))
            self._on_failure()
        if self._is_over:
            return Mask(np.zeros_like(mask.bits)).plus(self.vocabulary.eos_ids)
        return mask.plus(self._enders) if self._may_end else mask


class Grammars:
    """Compiles grammars for one model, on any thread. It does nothing until the first is wanted."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, eos_ids: Set[int]) -> None:
        self._read_vocabulary = partial(Vocabulary, tokenizer, vocab_size, eos_ids)
        self._vocabulary: Vocabulary | None = None
        self._compiled: dict[tuple[str, str], LLMatcher] = {}
        self._vocabulary_lock, self._lock = threading.Lock(), threading.Lock()
        self._pool = ThreadPoolExecutor(_MASK_THREADS, "masks")

    def compile(self, lark: str, cache_salt: str = "") -> Grammar:
        """For `Sequence.grammar`. It may take a second, so it is not for the step's thread."""
        from llguidance import LLMatcher, LLParserLimits

        with self._vocabulary_lock:
            self._vocabulary = vocabulary = self._vocabulary or self._read_vocabulary()
        key = (lark, cache_salt)
        with self._lock:
            start = self._compiled.get(key)
        if start is None:
            limits = LLParserLimits(**_LIMITS, verbose_errors=False)
            start = LLMatcher(vocabulary.table, lark, log_level=0, limits=limits)
            (trial := start.deep_copy()).compute_bitmask()
            if trial.is_error():
                raise InputError(
                    f"the reply cannot be kept to this form: {brief(trial.get_error())}"
                )
        with self._lock:
            self._compiled.pop(key, None)
            self._compiled[key] = start
            if len(self._compiled) > _KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
        return Grammar(lark, start, vocabulary, self._pool, partial(self._forget, key))

    def _forget(self, key: tuple[str, str]) -> None:
        """Copies share their lexer, which stays spoilt once it has run into a limit."""
        with self._lock:
            self._compiled.pop(key, None)
