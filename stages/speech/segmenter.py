"""Cuts a reply, as it is written, into pieces of plain text to speak."""

import re
from collections import deque
from typing import NamedTuple

from .english.dates import MONTHS
from .markdown import MARK, WRAP, PlainText
from .pieces import (
    CLOSERS,
    INITIALS,
    LIST_LABEL,
    PAUSES,
    SURE_STOPS,
    UNSPACED_PAUSES,
    ends_sentence,
    is_abbreviation,
    word_set,
)

# After "U.S." or "Main St.", only a word like these shows that a new sentence has begun.
_SENTENCE_OPENERS = word_set(
    "The This That These Those It Its He She They We You There But However In If Please Then"
)
# A phrase that ends on one of these sounds broken off, and "a" would be read as the letter.
_LEANING_WORDS = word_set(
    "a an the of to in on at by for with from as and or but is are was were be that its my i"
)
_HALF_DAYS = ("a.m.", "p.m.", "A.M.", "P.M.")

# What shows that a written form may go on in the next word.
_OPERATORS = "-–−+×÷*/^=<>≤≥≠≈±·\\"
_TERM = re.compile(r".*[\d)}²³%]|.*\d!|.*\d[A-Za-z]{1,2}|[$(]*[A-Za-zα-ω]|.*\\.*")
_UNKNOWN = "0I="  # For a character that is not waited for: one of each kind that may join a form.
_BEFORE_A_NUMBER = re.compile(
    rf"(?:{'|'.join(month[:3] for month in MONTHS)})[a-z]*\.?"
    r"|[$€£¥~]|ft|[A-Z]{3}|[A-Za-z]{1,6}\."
)
_UNFINISHED_FORM = re.compile(
    r"(?:[\d¼-¾°]|\d (?:sq|fl)\.?|\d to|\d(?:st|nd|rd|th)(?: of)?|(?<!\S)[\d.]+ [mb]illion"
    r"|[+×÷=<>≤≥≠≈±]|\{[^}]*|\\[a-z]+)$"
)

_MAX_WORD_CHARACTERS = 120
# Bounds on one piece, and so on one step of the talker. Past the first, any comma ends it.
_LONG_CHARACTERS, _MAX_CHARACTERS = 160, 320
# How far a piece may run over its bound to finish a written form.
_SPARE_WORDS, _SPARE_CHARACTERS = 12, 60
_HELD_WORDS = 8  # At the start of a line, numbers may turn out to be the labels of a list.
_SHORT_LINE = 30  # In characters. No one wraps text so narrowly.


class Piece(NamedTuple):
    text: str
    """Plain words, with one space between them."""
    word_ends: list[int]
    """For each word, how many characters of the reply as it was written lead up to its end."""


class Segmenter:
    """It reads a character at a time, so the cuts cannot depend on how the text arrived.

    The first piece has about `first_words` words, so that speech starts early. The second may end
    at a comma or after three times as many, to be ready before the first has been played.
    The rest are sentences, headings, items and rows.
    """

    def __init__(self, first_words: int) -> None:
        self._word_limits = [first_words, 3 * first_words]
        self._plain = PlainText()
        self._word = self._line = ""
        self._words: list[str] = []
        self._block_start = True
        self._is_label = self._undecided = self._after_short_line = False
        self._pieces: list[Piece] = []
        self.num_read = 0
        self._word_ends: list[int] = []
        self._written_end = self._word_began = self._last_end = 0
        self._gaps = deque([0] * _HELD_WORDS, _HELD_WORDS)
        """Where the last few written words end, with their closing marks and links."""

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """The pieces that this text completes."""
        for character in text:
            if character.isspace():
                self._note_gap()
            else:
                self._written_end = self.num_read + 1
            self._take(character, self._plain.feed(character))
            self.num_read += 1
        if last:
            self._note_gap()
            self._take("\n", self._plain.feed("\n") + "\n")
        pieces, self._pieces = self._pieces, []
        return pieces

    def _note_gap(self) -> None:
        if self._gaps[-1] < self._written_end:
            self._gaps.append(self._written_end)

    def _take(self, written: str, plain: str) -> None:
        """What one written character let out. All but its end may have been held back."""
        for index, character in enumerate(plain, 1):
            if not self._word:
                self._word_began = self.num_read if index == len(plain) else self._last_end
            elif character.isspace():
                num_later = len(re.findall(r"\S\s", plain[index:] + written))
                gap = self._gaps[-min(1 + num_later, _HELD_WORDS)]
                self._end_word(gap if gap > self._word_began else self.num_read)
            if character == "\n":
                self._cut(".")
                self._block_start, self._line = True, ""
            elif character == WRAP:
                self._end_line()
            elif character == MARK and self._undecided:
                self._decide(_UNKNOWN)
            elif not character.isspace():
                self._add(character)

    def _add(self, character: str) -> None:
        if self._undecided:
            self._decide(character)
            self._undecided = False
        self._word += character
        ends_word = character in SURE_STOPS or character in UNSPACED_PAUSES
        if ends_word or len(self._word) >= _MAX_WORD_CHARACTERS:
            self._end_word(self._written_end)

    def _end_word(self, end: int) -> None:
        word, self._word = self._word, ""
        if self._words and not self._is_label and is_abbreviation(self._words[-1]):
            self._settle_abbreviation(word)
        elif self._words and self._words[-1].endswith(_HALF_DAYS) and word in _SENTENCE_OPENERS:
            self._cut(".")
        self._is_label = self._block_start and bool(LIST_LABEL.fullmatch(word))
        self._block_start, self._undecided, self._after_short_line = False, True, False
        self._line = f"{self._line}{word} "[:_SHORT_LINE]
        self._words.append(word)
        self._last_end = max(self._last_end, end)
        self._word_ends.append(self._last_end)

    def _end_line(self) -> None:
        """The sentence goes on, unless its punctuation says otherwise."""
        line, self._line, self._after_short_line = self._line, "", False
        if self._undecided and self._words[-1].rstrip(CLOSERS).endswith(tuple(".!?:")):
            self._decide(_UNKNOWN)
        self._after_short_line = len(line) < _SHORT_LINE and line[:1].isupper()

    def _settle_abbreviation(self, following: str) -> None:
        """End the sentence at its dot, or take the dot off: the phonemiser would pause there."""
        *before, word = self._words
        in_a_name = INITIALS.fullmatch(following) or (before and before[-1][0].isupper())
        if following.rstrip(",") in _SENTENCE_OPENERS:
            self._cut(".")
        elif len(word) > 2 or (in_a_name and word != "A."):
            self._words[-1] = word[:-1]

    def _decide(self, following: str) -> None:
        """Whether to cut after the last word, now that the next one's first character is known."""
        written = self._words[-1]
        word, length = written.rstrip(CLOSERS), sum(map(len, self._words)) + len(self._words)
        may_end = not (self._is_label or is_abbreviation(written) or written.endswith(_HALF_DAYS))
        if may_end and following != "=" and ends_sentence(word, following[0]):
            self._cut(".")
            return
        is_wordy = may_end and any(
            len(self._words) >= limit + _SPARE_WORDS for limit in self._word_limits[:1]
        )
        overruns = is_wordy or length >= _MAX_CHARACTERS + _SPARE_CHARACTERS
        is_due = length >= _MAX_CHARACTERS or (may_end and self._is_phrase(word, length, following))
        if overruns or (is_due and not any(_may_go_on(self._words, c) for c in following)):
            self._cut(",")

    def _is_phrase(self, word: str, length: int, following: str) -> bool:
        at_pause, leans = word.endswith(PAUSES), word.lower() in _LEANING_WORDS
        if self._after_short_line and following.isupper() and not leans:
            return True  # A verse, or a list without marks.
        if not self._word_limits:
            return at_pause and length >= _LONG_CHARACTERS
        if word.endswith(UNSPACED_PAUSES) or (at_pause and len(self._words) >= 3):
            return True
        return len(self._words) >= self._word_limits[0] + (3 if leans or word.endswith(".") else 0)

    def _cut(self, punctuation: str) -> None:
        piece, self._words, self._undecided = " ".join(self._words), [], False
        ends, self._word_ends = self._word_ends, []
        if any(character.isalnum() for character in piece):
            # The voice takes its intonation from the closing mark.
            is_closed = piece.rstrip(CLOSERS).endswith((*".!?…—", *SURE_STOPS, *PAUSES))
            self._pieces.append(Piece(piece if is_closed else piece + punctuation, ends))
            del self._word_limits[:1]


def _may_go_on(words: list[str], following: str) -> bool:
    """Whether a cut before this character could split a date, a measure, a formula or a name."""
    before, word = ["", *words][-2:]
    if is_abbreviation(word) or _UNFINISHED_FORM.search(" ".join(words[-4:])):
        return True
    if word.endswith(_HALF_DAYS) or (word[-1] in _OPERATORS and _TERM.fullmatch(before)):
        return True
    if _TERM.fullmatch(word) and (following in _OPERATORS or following.isdecimal()):
        return True
    if following.isdecimal():
        is_day = word[0].isdecimal() and word.endswith(",")
        return bool(_BEFORE_A_NUMBER.fullmatch(before if is_day else word))
    return word[0].isupper() and word.isalpha() and following in "IVX"
