"""Numbers that stand alone, and the readings that the other forms are made of."""

import re
import unicodedata

from num2words import num2words

NUMBER = r"(?:(?:\d{1,3}(?:,\d{2,3})*,\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
FRACTION = r"(?:\d+[ -])?\d{1,2}/(?:1?\d|20|32|64|100)(?![\d/]|[.,]\d)"
DASH = "[-–—]"
_MAX_DIGITS = 15
_PARTS = {2: ("half", "halves"), 4: ("quarter", "quarters")}


def _words(number: int, kind: str) -> str:
    return num2words(number, to=kind).replace(",", "")


def digits(text: str) -> str:
    return " ".join(_words(int(digit), "cardinal") for digit in text if digit.isdecimal())


def cardinal(text: str) -> str:
    """`text` matches `NUMBER`. One that is very long or begins with 0 is a code."""
    whole, _, decimals = text.replace(",", "").partition(".")
    is_code = not whole or len(whole) > _MAX_DIGITS or whole.startswith("0")
    words = digits(whole) if is_code else _words(int(whole), "cardinal")
    return f"{words} point {digits(decimals)}".lstrip() if decimals else words


def ordinal(number: int) -> str:
    return _words(number, "ordinal")


def year(text: str) -> str:
    return _words(int(text), "year")


def plural(words: str) -> str:
    return re.sub("y$", "ie", words) + ("es" if words.endswith("x") else "s")


def amount(text: str) -> str:
    """`text` matches `FRACTION` or `NUMBER`."""
    if "/" not in text:
        return cardinal(text)
    *whole, above, below = re.split("[ /-]", text)
    if not 0 < int(above) < int(below) or above[0] == "0" or below[0] == "0":
        link = "out of" if above == below else "over"
        return " ".join([*map(cardinal, whole), cardinal(above), link, cardinal(below)])
    name = ordinal(int(below)).removeprefix("one ")
    one, several = _PARTS.get(int(below), (name, f"{name}s"))
    count = "one" if not whole else "an" if one.startswith("e") else "a"
    part = f"{count} {one}" if above == "1" else f"{cardinal(above)} {several}"
    return " and ".join([*map(cardinal, whole), part])


def join_digit_groups(text: str) -> str:
    """Writes "1 000" and "1½" in the usual way."""
    text = re.sub(r"[¼-¾⅐-⅞]", lambda m: " " + unicodedata.normalize("NFKC", m[0]), text)
    return re.sub(
        r"(?<![\w.,/])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?! ?\d)",
        _joined,
        " ".join(text.replace("⁄", "/").split()),
    )


def _joined(match: re.Match[str]) -> str:
    is_a_list = len(match[0]) % 4 == 3 and " 0" not in match[0]  # As in "100 200 300".
    return match[0] if is_a_list else match[0].replace(" ", ",")


def say_numbers(text: str) -> str:
    text = re.sub(r"\d+(?:\.\d+){2,}", _dotted, text)
    text = re.sub(r"(?<=\d)\.(?=x\b)", " point ", text)
    text = re.sub(rf"(?<![\w/.,]){FRACTION}(?:(?:rd|th)s?\b)?", _fraction, text)
    text = re.sub(
        r"(?<![\d,])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?:st|nd|rd|th)\b",
        lambda match: f" {ordinal(int(match[1].replace(',', '')))}",
        text,
    )
    text = re.sub(r"\b(\d{1,3})['’]?s\b", lambda match: plural(cardinal(match[1])), text)
    return re.sub(NUMBER, _apart, text)


def _dotted(match: re.Match[str]) -> str:
    """A version, or an IP address."""
    parts = match[0].split(".")
    if len(parts) == 4:
        return f" {' dot '.join(map(digits, parts))} "
    return f" {' point '.join(map(cardinal, parts))} "


def _fraction(match: re.Match[str]) -> str:
    return amount(match[0].rstrip("rdths"))


def _apart(match: re.Match[str]) -> str:
    """Spaced from the letters of a name such as "H2O"."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return " " * (before.isalnum() or before == ",") + cardinal(match[0]) + " " * after.isalnum()
