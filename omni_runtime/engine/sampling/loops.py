"""Tells a reply that goes round in circles from one that repeats itself with a reason.

A loop is the same tokens many times over or, more often, a long stretch of prose with few different
phrases and hardly a new word. A table has new rows, a refrain is short, a copy is in the prompt,
and the question may say how many rounds it wants. In doubt, a reply goes on.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator

Spell = Callable[[int], str]
"""A token's text, with U+FFFD for a part of a character."""

DATA_MARKS = r'[|{}\[\]=]|":'

_PHRASE_TOKENS, _COPIED_TOKENS = 4, 8
_LEAST_ROUNDS, _LONGEST_ROUND = 12, 64
_LEAST_WORDY_TOKENS, _LEAST_OTHER_TOKENS = 96, 320
# A stretch's tokens, the largest share of different phrases in it, and the most new words.
_PROSE_LOOP, _ANY_LOOP = (256, 0.45, 3), (1024, 0.2, 3)
_LEAST_WORDS = 64  # In some scripts, such a stretch is only a line or two.
_CHECK_EVERY = 8
_LIST_NUMBER = re.compile(r"\W*(?:[^\W\d]+ )?(\d{1,6})[.):]")
_TABLE_ROW = re.compile(r"\S[^|\t]*[|\t]|(\d\D+){2}\d")
_LONGEST_LINE, _LONGEST_LABEL, _QUESTION_TOKENS = 300, 30, 128
_FIRST_SPARE_LETTER, _NUM_SPARE_LETTERS = 0x20000, 40_000

_COUNT = re.compile(r"(?<![\d.])(?!(?:19|20)\d\d\b)(\d{1,6})[ -]?(?!times \d)[^\W\d]")
_COUNT_WORDS = {r"twelve|\w+teen": 19, r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty": 99}
_COUNT_WORDS |= {"hundred": 999, "thousand": 9999}


def phrases(token_ids: list[int], length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(token_ids[start:] for start in range(length)), strict=False)


def question_of(prompt: list[int], spell: Spell) -> str:
    return "".join(map(spell, prompt[-_QUESTION_TOKENS:])).lower()


def _count_asked(question: str) -> int:
    """As in "50 times", "50x" or "a hundred lines"; 0 if it names none. A year is no count."""
    counts = [int(count) for count in _COUNT.findall(question.replace(",", ""))]
    counts += [most for word, most in _COUNT_WORDS.items() if re.search(rf"\b({word})\b", question)]
    return max(counts, default=0)


def items_asked(prompt: list[int], spell: Spell) -> int:
    """A list may have an answer for each line of the prompt, and they may all be the same."""
    num_lines = sum("\n" in spell(token) for token in prompt)
    return max(_count_asked(question_of(prompt, spell)), num_lines)


class LoopWatch:
    def __init__(self, prompt: list[int], spell: Spell, min_tokens: int = 0) -> None:
        self._spell, self._count_asked = spell, _count_asked(question_of(prompt, spell))
        self._items_asked = items_asked(prompt, spell)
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
        # A part of a character stands as a letter of its own, so that such words differ too.
        letter = chr(_FIRST_SPARE_LETTER + token % _NUM_SPARE_LETTERS)
        for character in self._spell(token).replace("\ufffd", letter):
            self._read(character)
        self._recent = (*self._recent[1 - _COPIED_TOKENS :], token)
        if self._uncopied[self._recent]:
            self._uncopied[self._recent] -= 1
            self._start_afresh()
        if not self.is_loop and self._num_tokens >= self._next_check:
            self._next_check = self._num_tokens + _CHECK_EVERY
            self.is_loop = (
                any(map(self._has_period, range(1, _LONGEST_ROUND + 1)))
                or (self._is_stale(*_PROSE_LOOP) and self._is_prose(_PROSE_LOOP[0], _LEAST_WORDS))
                or self._is_stale(*_ANY_LOOP)
            )

    def _read(self, character: str) -> None:
        self._line = self._line[-_LONGEST_LINE:] + character
        if unicodedata.category(character)[0] in "LMN":
            self._word += character
            return
        word, self._word = self._word, ""
        if len(self._line) < _LONGEST_LABEL and (label := _LIST_NUMBER.fullmatch(self._line)):
            self._read_list_number(int(label[1]))
        elif word and self._is_new(word.lower()):
            self._new_words.append(len(self._stretch))
        if character == "\n":
            line, self._line = self._line, ""
            if _TABLE_ROW.search(line) and self._is_new(line):
                self._start_afresh()

    def _read_list_number(self, number: int) -> None:
        """A list that counts on while it names the same thing is a loop too."""
        if number <= self._items_asked and self._is_new(f"item {number}"):
            self._start_afresh()
        while len(self._stretch) > 1 and self._spell(self._stretch[-2]).strip().isdecimal():
            del self._stretch[-2]

    def _is_new(self, text: str) -> bool:
        known = len(self._seen)
        self._seen.add(text)
        return len(self._seen) > known

    def _start_afresh(self) -> None:
        self._stretch, self._new_words = [], []

    def _has_period(self, period: int) -> bool:
        tokens = self._stretch
        length = max(_LEAST_ROUNDS * period, _LEAST_WORDY_TOKENS)
        if len(tokens) < length or tokens[-1] != tokens[-1 - period]:
            return False
        if not self._is_prose(period):  # Such as the zeros of a large number, or an empty grid.
            length = max(length, _LEAST_OTHER_TOKENS)
        is_exact = len(tokens) >= length and tokens[-length:-period] == tokens[period - length :]
        return is_exact and self._is_overdone(period)

    def _is_stale(self, length: int, share: float, new_words: int) -> bool:
        if (start := len(self._stretch) - length) < 0:
            return False
        if sum(end > start for end in self._new_words[-new_words - 1 :]) > new_words:
            return False
        different = len(set(phrases(self._stretch[start:], _PHRASE_TOKENS)))
        return different <= share * length and self._is_overdone(different)

    def _is_prose(self, length: int, least_words: int = 0) -> bool:
        text = "".join(map(self._spell, self._stretch[-length:]))
        num_letters = sum(character.isalpha() or character == "\ufffd" for character in text)
        is_data = 20 * len(re.findall(DATA_MARKS, text)) >= length
        return 2 * num_letters >= length and not is_data and len(text.split()) >= least_words

    def _is_overdone(self, round_length: int) -> bool:
        return self._num_tokens > 2 * round_length * self._count_asked
