"""Which characters are said, and in what form."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby

# By the first word of a letter's Unicode name. Every voice also reads Latin.
_LANGUAGES_BY_SCRIPT = {
    "ARABIC": "ar fa ps sd ug ur",
    "ARMENIAN": "hy hyw",
    "BENGALI": "as bn bpy",
    "CHEROKEE": "chr",
    "CJK": "hak ja yue zh",
    "CYRILLIC": "ab ba be bg bs cv kk ky mk mn nog ru sr tt uk uz",
    "DEVANAGARI": "hi kok mr ne",
    "ETHIOPIC": "am ti",
    "GEORGIAN": "ka",
    "GREEK": "el grc",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "IDEOGRAPHIC": "ja",
    "KANNADA": "kn",
    "KATAKANA": "ja",
    "MALAYALAM": "ml",
    "MYANMAR": "my shn",
    "ORIYA": "or",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}
_ANY_SCRIPT = ("", "LATIN", "COMBINING", "MICRO", "MASCULINE", "FEMININE")
# espeak says the code of a Latin letter that it does not know. These languages use rare ones.
_WIDE_LATIN_LANGUAGES = ("az", "ro", "tr", "vi", "zh")


@lru_cache(4096)
def ordinary_form(character: str) -> str | None:
    """A styled or wide character becomes a plain one. None for emoji and control characters."""
    if character in "\u00ad\u2060\ufeff" or "\ufe00" <= character <= "\ufe0f":
        return ""
    category = unicodedata.category(character)
    if category in ("Cc", "Cn", "Co", "Cs", "Me") or character in "®™•◦‣†‡":
        return None
    if category == "Cf":  # Persian and Indic words have joiners inside.
        return character if character == "\u200c" else None if character == "\u200b" else ""
    style = unicodedata.decomposition(character).partition(" ")[0]
    keeps_its_meaning = style in ("<super>", "<fraction>") or character in "，！？；…µำ"
    if style.startswith("<") and not keeps_its_meaning and category != "Sk":
        return unicodedata.normalize("NFKC", character)
    is_picture = category in ("So", "Sk") and character >= "\u2190"
    return None if is_picture else character


def sayable(text: str, language: str) -> str:
    """Without the letters of other scripts, which the phonemiser would describe one by one."""
    text, kept = unicodedata.normalize("NFC", text), []
    for script, run in groupby(text, _script):
        letters = "".join(run)
        if script == "LATIN" and language not in _WIDE_LATIN_LANGUAGES:
            letters = _known_latin(letters)
        is_symbol = script == "GREEK" and len(letters) <= 2
        is_own = language in _LANGUAGES_BY_SCRIPT.get(script, "").split()
        if script in _ANY_SCRIPT or is_symbol or is_own:
            kept.append(letters)
        elif script != "MODIFIER":
            kept.append(" ")
    return " ".join("".join(kept).split())


def _script(character: str) -> str:
    if unicodedata.category(character)[0] not in "LM" or character in "ʼ":
        return ""
    return unicodedata.name(character, "UNNAMED").replace("-", " ").partition(" ")[0]


def _known_latin(word: str) -> str:
    """Rare accents are taken off. A word in phonetic letters is left out."""
    word = re.sub("[İƀ-\uffff]", lambda letter: unicodedata.normalize("NFD", letter[0])[0], word)
    return word.replace("ı", "i") if max(word) < "ƀ" else " "
