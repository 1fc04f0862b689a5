"""Web and e-mail addresses, and phone numbers."""

import re

from .numbers import digits

_HOST = r"[\w-]+(?:\.[\w-]+)+"
_ADDRESS = re.compile(
    rf"(?<![\w.+-])(?:(?:https?|ftp)://|(?=www\.)|(?=[\w.+-]+@{_HOST})"
    r"|(?=[\w.-]+\.(?:com|org|net|edu|gov|io|dev|ai|co|uk)\b))"
    r"([^\s?#<>\"”)]*[^\s?#<>\"”).,;:!'’])(?:[?#][^\s\"”)]*[\w=])?"
)
_SEPARATORS = {".": "dot", "/": "slash", "@": "at", "-": "dash", ":": "colon", "+": "plus"}
_PHONE_NUMBER = re.compile(
    r"""(?<![\w.,$€£/-])(?:
        \+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){7,12}
        | (?:1[ .-])?(?:\(\d{3}\)[ ]?|\d{3}[ .-])\d{3}[ .-]\d{4}
        | 0\d{2,4}[ ]\d{3,4}[ ]?\d{3,4}
        | \d{3}-\d{2}-\d{4} | \d{5}-\d{4} | \d{4}(?:[ -]\d{4}){3} | 97[89](?:-\d+){2,4}
        | (?P<local>\d{3}-\d{4})
    )(?![\w%]|[.,-]\d)""",
    re.X,
)
_CODE = re.compile(
    r"(?i)\b((?:call|dial|text|phone|ext|extension|zip|code|pin)(?: is|[:.])? )(\d{3,})\b"
    r"(?![.,-]\d| [a-z]+(?:s|le)\b)"
)


def say_addresses(text: str) -> str:
    text = _ADDRESS.sub(_address, text)
    text = re.sub(r"(\d\.\d+\.\d+|localhost):(\d+)", lambda m: f"{m[1]} port {digits(m[2])}", text)
    # As in "main.py" and ".NET".
    return re.sub(
        r"(?<=[A-Za-z]{2})\.(?=[a-z]{1,4}\b)|(?<![^\s/(])\.(?=[A-Za-z]{2})", " dot ", text
    )


def _address(match: re.Match[str]) -> str:
    """Without its scheme and query, which tell a listener nothing."""
    parts = re.findall(r"[^\W\d_]+|\d+|[./@:+-]", re.sub(r"%[\dA-F]{2}", " ", match[1].rstrip("/")))
    words = {"www": "WWW", "io": "IO", "ai": "AI", "uk": "UK", **_SEPARATORS}
    return " ".join(digits(p) if p.isdecimal() and len(p) > 2 else words.get(p, p) for p in parts)


def say_phone_numbers(text: str) -> str:
    return _CODE.sub(lambda m: m[1] + digits(m[2]), _PHONE_NUMBER.sub(_phone_number, text))


def _phone_number(match: re.Match[str]) -> str:
    is_round = re.fullmatch(r"\d\d0-[1-9]\d\d0", match["local"] or "")
    if is_round and not re.search(r"(?i)\b(?:call|dial|phone|tel|fax)\b", match.string):
        return match[0]  # A range.
    return "plus " * match[0].startswith("+") + ", ".join(map(digits, re.findall(r"\d+", match[0])))
