"""Tells a reply that goes round in circles from one that repeats itself with a reason.

A loop seldom repeats exactly, so it is told by what it lacks: over a long stretch there are few
different phrases and hardly a new word. A table has new rows, a refrain is short, and a copy is
in the prompt.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

Spell = Callable[[int], str]
"""A token's text."""

_PHRASE_TOKENS, _COPIED_TOKENS = 4, 8
# A stretch's tokens, the largest share of different phrases in it, and the most new words.
_LOOPS = ((96, 0.17, 0), (256, 0.45, 3), (1024, 0.35, 7))
_CHECK_EVERY = 8
_LIST_NUMBER = re.compile(r"\s*\d+[.)]\W*")
_TABLE_ROW = re.compile(r"\S.*[|\t]|(\d+\D+){2}\d")
_LONGEST_LINE = 1000
_ASKED_ROUNDS = re.compile(r"\b(?:(\d{1,6})|ten|twelve|\w+teen|\w+ty|hundred) times\b", re.I)
_QUESTION_TOKENS = 128


def phrases(token_ids: list[int], length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(token_ids[start:] for start in range(length)), strict=False)


def question_of(prompt: list[int], spell: Spell) -> str:
    return "".join(map(spell, prompt[-_QUESTION_TOKENS:]))


def rounds_asked(question: str) -> int:
    """As in "Write it 50 times"; 0 if it names no count. A count in words is at most 100."""
    return max((int(count or 100) for count in _ASKED_ROUNDS.findall(question)), default=0)


class LoopWatch:
    def __init__(self, prompt: list[int], spell: Spell, min_tokens: int = 0) -> None:
        self._spell, self._rounds_asked = spell, rounds_asked(question_of(prompt, spell))
        self._uncopied = Counter(phrases(prompt, _COPIED_TOKENS))
        self._recent: tuple[int, ...] = ()
        self._stretch: list[int] = []
        """The tokens since the last new row or copied phrase, without the numbers of a list."""
        self._new_words: list[int] = []
        """Where in the stretch each one ended."""
        self._seen: set[str] = set()
        self._word = self._line = ""
        self._num_tokens, self._next_check = 0, min_tokens
        self.is_loop = False

    def push(self, token: int) -> None:
        self._num_tokens += 1
        self._stretch.append(token)
        self._read(self._spell(token))
        self._recent = (*self._recent[1 - _COPIED_TOKENS :], token)
        if self._uncopied[self._recent]:
            self._uncopied[self._recent] -= 1
            self._start_afresh()
        if not self.is_loop and self._num_tokens >= self._next_check:
            self._next_check = self._num_tokens + _CHECK_EVERY
            self.is_loop = any(self._is_circular(*limits) for limits in _LOOPS)

    def _read(self, text: str) -> None:
        was_number = self._line.strip().isdecimal()
        for character in text:
            self._line = self._line[-_LONGEST_LINE:] + character
            if character.isalnum():
                self._word += character
                continue
            word, self._word = self._word, ""
            if was_number and _LIST_NUMBER.fullmatch(self._line):
                self._forget_number()
                was_number, self._line = False, ""
            elif word and self._is_new(word.lower()):
                self._new_words.append(len(self._stretch))
            if character == "\n":
                line, self._line = self._line, ""
                if _TABLE_ROW.search(line) and self._is_new(line):
                    self._start_afresh()

    def _forget_number(self) -> None:
        """A list that counts on while it names the same thing is a loop too."""
        while len(self._stretch) > 1 and self._spell(self._stretch[-2]).strip().isdecimal():
            del self._stretch[-2]

    def _is_new(self, text: str) -> bool:
        known = len(self._seen)
        self._seen.add(text)
        return len(self._seen) > known

    def _start_afresh(self) -> None:
        self._stretch, self._new_words = [], []

    def _is_circular(self, length: int, share: float, new_words: int) -> bool:
        if (start := len(self._stretch) - length) < 0:
            return False
        if sum(end > start for end in self._new_words[-new_words - 1 :]) > new_words:
            return False
        different = len(set(phrases(self._stretch[start:], _PHRASE_TOKENS)))
        return different <= share * length and self._num_tokens > 2 * different * self._rounds_asked
