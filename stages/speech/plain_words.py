"""Turns written forms into words that a phonemiser reads as a person would."""

import re
import unicodedata

_LINE_MARK = re.compile(r"#{1,6}|>+|[-+*•]|=+|(```|~~~)[^`]*")
_RULE = re.compile(r"[-_*:|]{2,}|\||#+|\[[xX]\]")
_TAG = re.compile(r"</?(?:br|hr|p|b|i|u|em|strong|code|pre|sub|sup|li|ul|ol)(?:/?>|$)|^/>")
_FOOTNOTE = re.compile(r"(?<=[.,;:!?])(?:\[\d+\])+")
_DROPPED = re.compile(r"[`\\]|~~|^#+(?=\D)|^<(?=http)|(?<=\w)>(?=\W*$)")
# Each becomes a space, so that its neighbours do not run together. Stars between numbers stay.
_SEPARATORS = re.compile(r"(?P<operator>(?<=[\d)])\*{1,2}(?=[\d(]))|!\[|[\[\]_|*]")
_SPACE_BEFORE_ENDING = re.compile(r" +(?=[.,;:!?)\"”]|['’]s\b)|(?<=[(\"“]) +")

_PRICE = re.compile(
    r"([$€£])(\d+(?:,\d{3})*)(?:\.(\d+))?( (?:thousand|million|billion|trillion))?\b"
)
_CURRENCIES = {"$": ("dollar", "cents"), "€": ("euro", "cents"), "£": ("pound", "pence")}


def plain_word(word: str, at_line_start: bool) -> str:
    """A word without its Markdown marks, emoji and control characters. It may be empty."""
    if (at_line_start and _LINE_MARK.fullmatch(word)) or _RULE.fullmatch(word):
        return ""
    if word == "*":  # Alone in mid-line it multiplies.
        return word
    word = _DROPPED.sub("", _FOOTNOTE.sub("", _TAG.sub(" ", word)))
    word = _SEPARATORS.sub(lambda match: match["operator"] or " ", word)
    spoken = "".join(" " if _is_silent(character) else character for character in word)
    return _SPACE_BEFORE_ENDING.sub("", " ".join(spoken.split()))


def _is_silent(character: str) -> bool:
    category = unicodedata.category(character)
    if category in ("Cc", "Cn", "Co") or character in "\ufe0f\ufeff\u200b":
        return True
    return category in ("So", "Sk") and character >= "\u2190"


def english_prices(text: str) -> str:
    """The phonemiser would read "$5.99" as "dollar five point nine nine"."""

    def spell(match: re.Match[str]) -> str:
        symbol, whole, fraction, scale = match.groups("")
        unit, hundredths = _CURRENCIES[symbol]
        if scale or len(fraction) not in (0, 2):
            return f"{whole}{'.' if fraction else ''}{fraction}{scale} {unit}s"
        amount, small = f"{whole} {unit}{'' if whole == '1' else 's'}", int(fraction or 0)
        if not small:
            return amount
        return f"{small} {hundredths}" if whole == "0" else f"{amount} {small}"

    return _PRICE.sub(spell, text)
