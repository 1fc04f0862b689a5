"""Cuts a reply, as it is written, into pieces of plain text to speak."""

import re
import unicodedata

_TITLES = {
    "dr",
    "mr",
    "mrs",
    "ms",
    "prof",
    "st",
    "mt",
    "sr",
    "jr",
    "gen",
    "capt",
    "lt",
    "rev",
    "vs",
}
_BEFORE_NUMBERS = {"no", "fig", "vol", "p", "pp", "approx", "ca", "ch", "sec", "jan", "feb", "mar"}
_BEFORE_NUMBERS |= {"apr", "jun", "jul", "aug", "sep", "sept", "oct", "nov", "dec"}
# A phrase that ends on one of these sounds broken off, and "a" would be read as the letter.
_LEANING_WORDS = {"a", "an", "the", "of", "to", "in", "on", "at", "by", "for", "with", "from", "as"}
_LEANING_WORDS |= {"and", "or", "but", "is", "are", "was", "were", "be", "that", "its", "my", "i"}

_UNSPACED_STOPS = "。！？"
_OPENERS, _CLOSERS = "\"'“‘(«", "\"'”’)»"
_MAX_WORD_CHARACTERS = 120
# Bounds on one piece, and so on one step of the talker. Past the first, any comma ends it.
_LONG_CHARACTERS, _MAX_CHARACTERS = 160, 320

_LINE_MARK = re.compile(r"#{1,6}|>+|[-+*•]|(```|~~~).*")
_RULE = re.compile(r"[-=_*:|]{2,}|\||#+|\[[xX]\]")
_LINK_TARGET = re.compile(r"\]\((?:[^()]|\([^()]*\))*\)?")
_TAG = re.compile(r"</?(?:br|hr|p|b|i|u|em|strong|code|pre|sub|sup|li|ul|ol)/?>")
_MARKS = re.compile(r"!\[|[\[\]`\\]|~~|\*{2,}|(?<!\d)\*|\*(?!\d)|^#+(?=\D)")
_INITIALS = re.compile(r"(?:[A-Z]\.){2,}|[A-HJ-Z]\.")


class Segmenter:
    """It reads a character at a time, so the cuts cannot depend on how the text arrived.

    The first piece has about `first_words` words, so that speech starts early. The second may end
    at a comma or after three times as many, to be ready before the first has been played.
    The rest are sentences or lines.
    """

    def __init__(self, first_words: int) -> None:
        self._word_limits = [first_words, 3 * first_words]
        self._word = ""
        self._words: list[str] = []
        self._line_start = True
        self._list_number = False
        self._undecided = False
        self._pieces: list[str] = []

    def feed(self, text: str, last: bool = False) -> list[str]:
        """The pieces that this text completes."""
        for character in text + "\n" * last:
            if character.isspace():
                self._end_word()
                if character == "\n":
                    self._cut(".")
                    self._line_start = True
                continue
            if self._undecided:
                self._decide(character)
            self._word += character
            if character in _UNSPACED_STOPS or len(self._word) >= _MAX_WORD_CHARACTERS:
                self._end_word()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _end_word(self) -> None:
        raw, self._word = self._word, ""
        if not raw or (self._line_start and _LINE_MARK.fullmatch(raw)) or _RULE.fullmatch(raw):
            return
        if word := raw if raw == "*" else _plain(raw):
            self._list_number = self._line_start and word.rstrip(".)").isdecimal()
            self._line_start = False
            self._words.append(word)
            self._undecided = True

    def _decide(self, following: str) -> None:
        """Whether to cut after the last word, now that the next one's first character is known."""
        self._undecided = False
        word = self._words[-1].rstrip(_CLOSERS)
        length = sum(map(len, self._words)) + len(self._words)
        stem = word.lstrip(_OPENERS)
        if (stem.endswith(".") and stem[:-1].lower() in _TITLES) or _INITIALS.fullmatch(stem):
            self._words[-1] = word[:-1]  # The phonemiser would end a sentence at the dot.
        elif not self._list_number and _ends_sentence(word, following):
            self._cut(".")
        elif self._is_phrase(word, length):
            self._cut(",")
        if self._words and length >= _MAX_CHARACTERS:
            self._cut(",")

    def _is_phrase(self, word: str, length: int) -> bool:
        at_pause = word.endswith((",", ";", ":"))
        if not self._word_limits:
            return at_pause and length >= _LONG_CHARACTERS
        spare = len(self._words) - self._word_limits[0]
        leans = word.lower() in _LEANING_WORDS or word.endswith(".")
        return (at_pause and len(self._words) >= 3) or spare >= (3 if leans else 0)

    def _cut(self, punctuation: str) -> None:
        piece, self._words, self._undecided = " ".join(self._words), [], False
        if any(character.isalnum() for character in piece):
            # The voice takes its intonation from the closing mark.
            self._pieces.append(piece + punctuation if piece[-1].isalnum() else piece)
            del self._word_limits[:1]


def _ends_sentence(word: str, following: str) -> bool:
    if word.endswith(tuple(_UNSPACED_STOPS)):
        return True
    if following.islower():
        return False
    if not word.endswith("."):
        return word.endswith(("!", "?", "…"))
    stem = word.lstrip(_OPENERS)[:-1].lower()
    return stem not in ("e.g", "i.e") and not (following.isdecimal() and stem in _BEFORE_NUMBERS)


def _plain(word: str) -> str:
    """A word without its Markdown marks, emoji and control characters."""
    word = _MARKS.sub("", _TAG.sub(" ", _LINK_TARGET.sub("", word)))
    word = re.sub(r"^<(http\S+)>", r"\1", word).replace("_", " ").replace("|", " ")
    spoken = "".join(character for character in word if not _is_silent(character))
    return re.sub(r" +(?=[.,;:!?])", "", " ".join(spoken.split()))


def _is_silent(character: str) -> bool:
    category = unicodedata.category(character)
    if category in ("Cc", "Cn", "Co") or character in "\ufe0f\ufeff\u200b":
        return True
    return category in ("So", "Sk") and character >= "\u2190"
