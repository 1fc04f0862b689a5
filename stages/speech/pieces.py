"""Cuts a reply, as it is written, into pieces of plain text to speak."""

import re
from enum import IntEnum

from .english.dates import MONTHS
from .markdown import WRAP, PlainText


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ENDED_EARLY = "incomplete_speech"
"""The `stop_reason` of a talker that fell silent before it could have said its text."""

_TITLES = _words("dr mr mrs ms prof st mt sr jr gen capt lt sgt col rev sen gov rep vs")
_BEFORE_NUMBERS = _words(
    "no fig vol p pp approx c ca ch sec eq ext apt jan feb mar apr jun jul aug sep sept oct nov dec"
)
# After "U.S." or "Main St.", only a word like these shows that a new sentence has begun.
_SENTENCE_OPENERS = _words(
    "The This That These Those It Its He She They We You There But However In If Please Then"
)
# A phrase that ends on one of these sounds broken off, and "a" would be read as the letter.
_LEANING_WORDS = _words(
    "a an the of to in on at by for with from as and or but is are was were be that its my i"
)

# These need no space after them, and no look at what follows.
_SURE_STOPS, _UNSPACED_PAUSES = tuple("。！？।॥؟۔"), tuple("，、；")
_PAUSES = (*",;:،", *_UNSPACED_PAUSES)
_OPENERS, _CLOSERS = "\"'“‘(«", "\"'”’)»"
_INITIALS = re.compile(r"(?:[A-Z]\.){2,}|[A-HJ-Z]\.")
_LIST_LABEL = re.compile(r"\d+[.)]|[A-Fa-f][.)]")
_HALF_DAYS = ("a.m.", "p.m.", "A.M.", "P.M.")

# What shows that a written form may go on in the next word.
_OPERATORS = "-–−+×÷*/^=<>≤≥≠≈±·\\"
_TERM = re.compile(r".*[\d)}²³%]|.*\d!|.*\d[A-Za-z]{1,2}|[$(]*[A-Za-zα-ω]|.*\\.*")
_BEFORE_A_NUMBER = re.compile(
    rf"(?:{'|'.join(month[:3] for month in MONTHS)})[a-z]*\.?|[$€£¥~]|[A-Z]{{3}}|[A-Za-z]{{1,6}}\."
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
_SHORT_LINE = 30  # In characters. No one wraps text so narrowly.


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
        self._pieces: list[str] = []

    def feed(self, text: str, last: bool = False) -> list[str]:
        """The pieces that this text completes."""
        for character in self._plain.feed(text + "\n" * last) + "\n" * last:
            if character == "\n":
                self._end_word()
                self._cut(".")
                self._block_start, self._line = True, ""
            elif character == WRAP:
                self._end_line()
            elif character.isspace():
                self._end_word()
            else:
                self._add(character)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add(self, character: str) -> None:
        if self._undecided:
            self._decide(character)
            self._undecided = False
        self._word += character
        ends_word = character in _SURE_STOPS or character in _UNSPACED_PAUSES
        if ends_word or len(self._word) >= _MAX_WORD_CHARACTERS:
            self._end_word()

    def _end_word(self) -> None:
        word, self._word = self._word, ""
        if not word:
            return
        if self._words and not self._is_label and _is_abbreviation(self._words[-1]):
            self._settle_abbreviation(word)
        elif self._words and self._words[-1].endswith(_HALF_DAYS) and word in _SENTENCE_OPENERS:
            self._cut(".")
        self._is_label = self._block_start and bool(_LIST_LABEL.fullmatch(word))
        self._block_start, self._undecided, self._after_short_line = False, True, False
        self._line = f"{self._line}{word} "[:_SHORT_LINE]
        self._words.append(word)

    def _end_line(self) -> None:
        """The sentence goes on, unless its punctuation says otherwise."""
        self._end_word()
        line, self._line = self._line, ""
        if self._undecided and self._words[-1].rstrip(_CLOSERS).endswith(tuple(".!?:")):
            self._decide("0")  # The next line is not waited for, and a digit is the safest guess.
        self._after_short_line = len(line) < _SHORT_LINE and line[:1].isupper()

    def _settle_abbreviation(self, following: str) -> None:
        """End the sentence at its dot, or take the dot off: the phonemiser would pause there."""
        *before, word = self._words
        in_a_name = _INITIALS.fullmatch(following) or (before and before[-1][0].isupper())
        if following.rstrip(",") in _SENTENCE_OPENERS:
            self._cut(".")
        elif len(word) > 2 or (in_a_name and word != "A."):
            self._words[-1] = word[:-1]

    def _decide(self, following: str) -> None:
        """Whether to cut after the last word, now that the next one's first character is known."""
        written = self._words[-1]
        word, length = written.rstrip(_CLOSERS), sum(map(len, self._words)) + len(self._words)
        may_end = not (self._is_label or _is_abbreviation(written) or written.endswith(_HALF_DAYS))
        if may_end and following != "=" and _ends_sentence(word, following):
            self._cut(".")
            return
        is_wordy = may_end and any(
            len(self._words) >= limit + _SPARE_WORDS for limit in self._word_limits[:1]
        )
        overruns = is_wordy or length >= _MAX_CHARACTERS + _SPARE_CHARACTERS
        is_due = length >= _MAX_CHARACTERS or (may_end and self._is_phrase(word, length, following))
        if overruns or (is_due and not _may_go_on(self._words, following)):
            self._cut(",")

    def _is_phrase(self, word: str, length: int, following: str) -> bool:
        at_pause, leans = word.endswith(_PAUSES), word.lower() in _LEANING_WORDS
        if self._after_short_line and following.isupper() and not leans:
            return True  # A verse, or a list without marks.
        if not self._word_limits:
            return at_pause and length >= _LONG_CHARACTERS
        if word.endswith(_UNSPACED_PAUSES) or (at_pause and len(self._words) >= 3):
            return True
        return len(self._words) >= self._word_limits[0] + (3 if leans or word.endswith(".") else 0)

    def _cut(self, punctuation: str) -> None:
        piece, self._words, self._undecided = " ".join(self._words), [], False
        if any(character.isalnum() for character in piece):
            # The voice takes its intonation from the closing mark.
            is_closed = piece.rstrip(_CLOSERS).endswith((*".!?…—", *_SURE_STOPS, *_PAUSES))
            self._pieces.append(piece if is_closed else piece + punctuation)
            del self._word_limits[:1]


def _may_go_on(words: list[str], following: str) -> bool:
    """Whether a cut before this character could split a date, a measure, a formula or a name."""
    before, word = ["", *words][-2:]
    if _is_abbreviation(word) or _UNFINISHED_FORM.search(" ".join(words[-4:])):
        return True
    if word.endswith(_HALF_DAYS) or (word[-1] in _OPERATORS and _TERM.fullmatch(before)):
        return True
    if _TERM.fullmatch(word) and (following in _OPERATORS or following.isdecimal()):
        return True
    if following.isdecimal():
        is_day = word[0].isdecimal() and word.endswith(",")
        return bool(_BEFORE_A_NUMBER.fullmatch(before if is_day else word))
    return word[0].isupper() and word.isalpha() and following in "IVX"


class Pause(IntEnum):
    """How well a place in a text suits a cut."""

    NONE = 0
    WORD = 1
    CLAUSE = 2
    BEFORE_MARKS = 3
    """A sentence ends, but what follows may be nothing to say, such as an emoji."""
    SENTENCE = 4


def pause_between(before: str, after: str) -> Pause:
    if not before.strip() or after.startswith(tuple("”’)»")):
        return Pause.NONE
    full_stop = Pause.SENTENCE if any(map(str.isalnum, after)) else Pause.BEFORE_MARKS
    if before.endswith("\n"):
        return full_stop
    word = before.split()[-1]
    bare = word.rstrip(_CLOSERS)
    spaced = before[-1].isspace() or after[:1].isspace()
    if not spaced and not bare.endswith((*_SURE_STOPS, *_UNSPACED_PAUSES)):
        return Pause.NONE
    if _is_abbreviation(word) or _LIST_LABEL.fullmatch(before.splitlines()[-1].strip()):
        return Pause.NONE
    if _ends_sentence(bare, after.lstrip()[:1]):
        return full_stop
    return Pause.CLAUSE if bare.endswith(_PAUSES) else Pause.WORD


def _is_abbreviation(word: str) -> bool:
    stem = word.lstrip(_OPENERS)
    return (stem.endswith(".") and stem[:-1].lower() in _TITLES) or bool(_INITIALS.fullmatch(stem))


def _ends_sentence(word: str, following: str) -> bool:
    if word.endswith(_SURE_STOPS):
        return True
    if following.islower():
        return False
    if not word.endswith("."):
        return word.endswith(("!", "?", "…"))
    stem = word.lstrip(_OPENERS)[:-1].lower()
    return stem not in ("e.g", "i.e") and not (following.isdecimal() and stem in _BEFORE_NUMBERS)
