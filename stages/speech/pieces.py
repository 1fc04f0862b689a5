"""Where a text's punctuation lets it be cut into pieces, for any talker."""

import re
from enum import IntEnum


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ENDED_EARLY = "incomplete_speech"
"""The `stop_reason` of a talker that fell silent before it could have said its text."""
PART_ENDS = "part_ends"
"""A thinker's chunk with this tensor ends one utterance. The next comes as if it were a reply."""

_TITLES = word_set("dr mr mrs ms prof st mt sr jr gen capt lt sgt col rev sen gov rep vs")
_BEFORE_NUMBERS = word_set(
    "no fig vol p pp approx c ca ch sec eq ext apt jan feb mar apr jun jul aug sep sept oct nov dec"
)

# These need no space after them, and no look at what follows.
SURE_STOPS, UNSPACED_PAUSES = tuple("。！？।॥؟۔"), tuple("，、；")
PAUSES = (*",;:،", *UNSPACED_PAUSES)
_OPENERS, CLOSERS = "\"'“‘(«", "\"'”’)»"
INITIALS = re.compile(r"(?:[A-Z]\.){2,}|[A-HJ-Z]\.")
LIST_LABEL = re.compile(r"\d+[.)]|[A-Fa-f][.)]")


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
    bare = word.rstrip(CLOSERS)
    spaced = before[-1].isspace() or after[:1].isspace()
    if not spaced and not bare.endswith((*SURE_STOPS, *UNSPACED_PAUSES)):
        return Pause.NONE
    if is_abbreviation(word) or LIST_LABEL.fullmatch(before.splitlines()[-1].strip()):
        return Pause.NONE
    if ends_sentence(bare, after.lstrip()[:1]):
        return full_stop
    return Pause.CLAUSE if bare.endswith(PAUSES) else Pause.WORD


def is_abbreviation(word: str) -> bool:
    stem = word.lstrip(_OPENERS)
    is_title = stem.endswith(".") and stem[:-1].lower() in _TITLES and stem != "ms."
    return is_title or bool(INITIALS.fullmatch(stem))


def ends_sentence(word: str, following: str) -> bool:
    if word.endswith(SURE_STOPS):
        return True
    if following.islower():
        return False
    if not word.endswith("."):
        return word.endswith(("!", "?", "…"))
    stem = word.lstrip(_OPENERS)[:-1].lower()
    return stem not in ("e.g", "i.e") and not (following.isdecimal() and stem in _BEFORE_NUMBERS)
