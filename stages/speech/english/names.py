"""Abbreviations, initials and Roman numerals."""

import re

from ..pieces import word_set
from .numbers import cardinal, ordinal


def _pairs(text: str) -> dict[str, str]:
    return dict(entry.strip().split(" ", 1) for entry in text.split(","))


_TITLES = _pairs(
    """Dr Doctor, Mr Mister, Mrs Missus, Ms Miz, Prof Professor, St Saint, Mt Mount, Gen General,
    Capt Captain, Lt Lieutenant, Sgt Sergeant, Col Colonel, Rev Reverend, Sen Senator, Gov Governor,
    Rep Representative"""
)
_AFTER_NAMES = _pairs(
    """St Street, Ave Avenue, Rd Road, Blvd Boulevard, Jr Junior, Sr Senior,
    Inc Incorporated, Ltd Limited, Corp Corporation"""
)
_BEFORE_NUMBERS = _pairs(
    """no number, fig figure, vol volume, p page, pp pages, ch chapter, sec section, ca circa,
    c circa, eq equation, apt apartment"""
)
_ANYWHERE = _pairs(
    """e.g for example, i.e that is, etc et cetera, vs versus, approx approximately,
    dept department, w/o without, n/a not applicable, and/or and or, ph.d PHD,
    a.k.a also known as"""
)
_DOT = r"(?:\.(?!\W*$))?"  # One at the end also closes the sentence.

_NUMERAL = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:IX|IV|V?I{0,3})"
_NOT_NUMERALS = {"vi": "V.I", "xi": "Xi", "xl": "X.L", "xx": "X.X", "xxx": "X.X.X"}
_RULERS = word_set(
    """Alexander Alfonso Amenhotep Benedict Boniface Carlos Catherine Charles Christian Clement
    Constantine Darius Edward Elizabeth Felipe Ferdinand Francis Frederick George Gregory Gustav
    Harald Henri Henry Innocent Ivan James John Leo Leopold Louis Ludwig Mary Mehmed Napoleon
    Nicholas Otto Paul Peter Philip Pius Ramesses Ramses Richard Thutmose Urban Wilhelm William
    Cleopatra"""
)
_RANKS = word_set("King Queen Pope Emperor Empress Tsar Czar Prince Pharaoh Sultan Kaiser")
_COUNTED = word_set(
    """act appendix article book bowl chapter class episode figure grade level mark part phase
    scene schedule section series stage step table tier title type unit volume war"""
)
_AFTER_PRONOUN = re.compile(r"['’](?:m|ll|ve|d)\b| (?:am|have|think|know|can|will|do|don['’]t)\b")
_AFTER_RULER = re.compile(r"[^\w ]|$| (?:\W|(?:of|and|in|is|was|had|became|[a-z]+ed)\b)")
_BEFORE_OBJECTS = word_set("told tell ask asked thanks promised showed gave the")

# Three capitals are spelt out unless they look like a syllable, as "RAM" does, or are listed here.
_SHOUTED = word_set(
    """AM AN AS AT BE BY DO GO HE HI IF IN IS IT ME MY NO OF OH OK ON OR SO TO UP US WE ACT ADD AGE
    AGO AIR ALL AND ANY APP ARE ARM ART ASK BUY BYE CRY DAY DIE DRY DUE EAT END EYE FLY GUY HEY ICE
    ITS JOY KEY MAY ODD OFF OIL OLD ONE OUR OUT OWN PAY PRO SAY SEA SEE SHE SKY TEA THE TOO TRY TWO
    USE WAY WHO WHY YOU ZOO"""
)
_SPELT = word_set("CEO HIV SUV VIP DOJ DOD ROI SEC NYC IEEE UEFI OECD NCAA USDA IUPAC UAE")


def say_abbreviations(text: str) -> str:
    def say(pattern: str, table: dict[str, str], before: str = "", after: str = "") -> str:
        names = "|".join(map(re.escape, table))
        return re.sub(
            rf"{before}(?<![\w./'’-])(?P<name>{pattern % names}){after}",
            lambda match: table.get(match["name"]) or table[match["name"].lower()],
            text,
        )

    text = re.sub(r"(?<=[a-z\d] )(?:St|Dr)\b" + _DOT, _street, text)
    text = say("%s", _TITLES, after=r"\.?(?= (?:[A-Z][a-z'’]|[A-Z]\.? [A-Z]))")
    text = say("%s", _AFTER_NAMES, after=rf"\b{_DOT}")
    text = say("(?ai:%s)", _BEFORE_NUMBERS, before=r"(?<!\d )", after=r"\.(?= \d)")
    text = say("(?ai:%s)", _ANYWHERE, after=rf"(?![\w/]| Code){_DOT}")
    text = re.sub(r"(?<!\S)w/ ?(?=\w)", "with ", text)
    text = re.sub(r"(?<!\S)v(?=\d+(?:\.\d|\b))", "version ", text)
    return re.sub(r"(?<=[a-z] )v\.?(?= [A-Z][a-z])", "versus", text)


def _street(match: re.Match[str]) -> str:
    """After a name, unless that begins the sentence, as "Ask" does in "Ask Dr Smith"."""
    *earlier, name = match.string[: match.start()].split()
    is_address = earlier and (name[0].isupper() or name[0].isdecimal()) and name[-1].isalpha()
    before_name = re.match(r" [A-Z]", match.string[match.end() :])
    if is_address and (not before_name or earlier[-1].isdecimal()):
        return "Street" if match[0].startswith("St") else "Drive"
    return match[0]


def say_roman_numerals(text: str) -> str:
    text = re.sub(r"\bWW ?(II?|[12])\b", lambda m: f"World War {m[1]}", text)
    text = re.sub(
        r"\b(?=[ivxl]{2})(?:xl|lx{1,3}|x{0,3})(?:ix|iv|v?i{0,3})\b(?<=\w)|(?<=\()[iv](?=\) )",
        _small,
        text,
    )
    return re.sub(rf"(?<![\w.]){_NUMERAL}\b(?<=\w)(?!\.\w)", _numeral, text)


def _value(numeral: str) -> int:
    values = [
        {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}[letter]
        for letter in numeral.upper()
    ]
    return sum(-v if v < after else v for v, after in zip(values, [*values[1:], 0], strict=True))


def _small(match: re.Match[str]) -> str:
    if match[0] in _NOT_NUMERALS and not match.string.startswith(")", match.end()):
        return _NOT_NUMERALS[match[0]]
    is_an_argument = match.string[: match.start() - 1][-1:].isalnum() and len(match[0]) == 1
    return match[0] if is_an_argument else cardinal(str(_value(match[0])))


def _numeral(match: re.Match[str]) -> str:
    numeral, after = match[0], match.string[match.end() :]
    earlier, name = ["", "", *match.string[: match.start()].split()][-2:]
    name = name.lstrip("(\"“'")
    if len(numeral) < 5 and numeral.strip("IVXL"):
        return numeral  # Such as "CD" and "MIX".
    if len(numeral) == 1 and re.match("[&/]|-[a-z]", after):
        return numeral  # As in "X-ray" and "I/O".
    if numeral == "I" and (_AFTER_PRONOUN.match(after) or earlier.lower() in _BEFORE_OBJECTS):
        return numeral
    if numeral in ("V", "X", "L") and re.match(r"\.? [A-Z][a-z]", after) and earlier not in _RANKS:
        return numeral  # An initial.
    is_ruler = name in _RULERS and (numeral != "I" or _AFTER_RULER.match(after))
    if numeral != "L" and name.isalpha() and (is_ruler or earlier in _RANKS):
        return f"the {ordinal(_value(numeral))}"
    is_counted = name.lower() in _COUNTED and (len(numeral) > 1 or name[0].isupper())
    is_a_word = len(numeral) == 1 or numeral in ("XL", "XX", "XXX", "LV", "LX")
    is_a_drip = numeral == "IV" and name and (name.islower() or name == "An")
    if (is_counted and numeral != "L") or not (is_a_word or is_a_drip):
        return cardinal(str(_value(numeral)))
    return numeral


def say_initials(text: str) -> str:
    """With dots between its letters, the phonemiser reads an abbreviation letter by letter."""
    text = re.sub(r"\b([A-Z]{2,5})(s\b|\b)(?!['’]T\b)", _initials, text)
    text = re.sub(r"\b((?:[A-Z]\.)+[A-Z])\.(?= [a-z])", r"\1", text)
    # The letter, which would be read as the article unless a dash follows it.
    letter = r"(?:(?<=[\w,] )A(?= [a-z])|\bA(?= (?:plus|minus|times|equals|squared|divided|is)\b))"
    return re.sub(rf"(?<![\w.]){letter}", "A-", text)


def _initials(match: re.Match[str]) -> str:
    letters = match[1]
    is_syllable = re.fullmatch(r"[^AEIOU][AEIOU][^AEIOU]", letters)
    is_a_word = (
        is_syllable or letters in _SHOUTED or (len(letters) > 3 and re.search("[AEIOUY]", letters))
    )
    if is_a_word and letters not in _SPELT:
        return match[0]
    return ".".join(letters) + "'s" * bool(match[2])
