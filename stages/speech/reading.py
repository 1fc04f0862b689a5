"""From a piece of plain text to the words that a voice's phonemiser gets."""

import re

from .characters import sayable
from .english import in_english_words
from .latex import without_latex


def words_to_say(piece: str, language: str) -> str:
    """It is empty if there are none. `language` is a code such as "en"."""
    text = without_latex(sayable(piece, language))
    if language == "en":
        text = in_english_words(text)
    # What was left out may have stood in brackets or quotes, or between commas.
    text = re.sub(r"\(\W*\)|“\W*”|«\W*»|(?<!\S)/\s*/|\"\s*\"", " ", text)
    text = re.sub(r"\s+(?=[,.;:!?)](?!\w))|(?<=\()\s+", "", " ".join(text.split()))
    text = re.sub(r"[,:]+(?=[,.;:!?])", "", text).lstrip(",;: ")
    return text if any(map(str.isalnum, text)) else ""
