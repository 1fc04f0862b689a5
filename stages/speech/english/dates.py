"""Dates, years and times of day."""

import re

from .numbers import DASH, cardinal, ordinal, plural, year

MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
_MONTH = rf"\b(?:{'|'.join(MONTHS)})\b"
_SHORT_MONTHS = {month[:3]: month for month in MONTHS if month != "May"} | {"Sept": "September"}
_SHORT_MONTH = rf"\b(?:{'|'.join(_SHORT_MONTHS)})\b"
_WEEKDAYS = {
    day[:3]: f"{day}day" for day in ("Mon", "Tues", "Wednes", "Thurs", "Fri", "Satur", "Sun")
}
_WEEKDAY = r"\b(?<![Tt]he )(Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun)\b"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_YEAR = r"(?:1\d|20)\d\d"
_ENDS = r"(?![\w%°]|[.,:/]\d)"
_HALF_DAY = r"(?i: ?([ap])(?:\.m\b(?:\.(?!\W*$))?|m\b))"
_CLOCK = r"(?:[01]?\d|2[0-4]):[0-5]\d"

_YEAR_WORDS = r"in|since|until|till|year|circa|early|late|mid|AD|\d{4} by"
_BEFORE_YEARS = re.compile(
    rf"(?:\b(?:{_YEAR_WORDS})|{_MONTH}(?: [a-z-]+,?)?|©)[ -]$",
    re.I,
)
_BEFORE_COUNTS = re.compile(
    r"(?:[=+−×÷*^<>≤≥≈#]|\b(?:about|over|than|(?:answer|sum|total|result) is)) ?$"
)
_AFTER_COUNTS = re.compile(
    r" ?[=+−×÷*^<>≤≥]"
    r"| (?:people|men|women|children|feet|(?!was|has|does|this|his)[a-z]{2,}[^\Wsu]s)\b"
)


def say_dates(text: str) -> str:
    text = re.sub(
        rf"{_WEEKDAY}(?:\.?(?=,? (?:\d|{_MONTH}|{_SHORT_MONTH}))| ?{DASH} ?{_WEEKDAY})",
        lambda match: " to ".join(_WEEKDAYS[day[:3]] for day in match.groups() if day),
        text,
    )
    text = re.sub(rf"({_SHORT_MONTH})\.?(?= \d)|(?<=\d )({_SHORT_MONTH})", _long_month, text)
    text = re.sub(
        rf"\b(\d{{4}})([-/])(1[0-2]|0?[1-9])\2({_DAY})(?:(T)(?=\d)|\b)", _year_first, text
    )
    text = re.sub(rf"(?<![\w./])({_DAY})([-/.])({_DAY})\2({_YEAR}|\d\d){_ENDS}", _year_last, text)
    days = rf"({_DAY})(?:st|nd|rd|th)?(?: ?{DASH} ?({_DAY})(?:st|nd|rd|th)?)?"
    text = re.sub(rf"({_MONTH}) {days}{_ENDS}", lambda m: f"{m[1]} {_days(m[2], m[3])}", text)
    return re.sub(
        rf"(?<![\w.,:])([Tt]he )?{days} (?:of )?({_MONTH})",
        lambda m: f"{m[1] or 'the '}{_days(m[2], m[3])} of {m[4]}",
        text,
    )


def _long_month(match: re.Match[str]) -> str:
    return _SHORT_MONTHS[match[1] or match[2]]


def _days(*days: str | None) -> str:
    return " to ".join(ordinal(int(day)) for day in days if day)


def _year_first(match: re.Match[str]) -> str:
    date = f"{MONTHS[int(match[3]) - 1]} {_days(match[4])}, {year(match[1])}"
    return f"{date} at " if match[5] else date


def _year_last(match: re.Match[str]) -> str:
    first, second = int(match[1]), int(match[3])
    if (len(match[4]) == 2 and match[2] != "/") or min(first, second) > 12:
        return match[0]
    in_year = year(match[4]) if len(match[4]) == 4 else _two_digits(match[4])
    if first != second and max(first, second) <= 12:  # Countries differ on which is the month.
        return f"{cardinal(str(first))}, {cardinal(str(second))}, {in_year}"
    return f"{MONTHS[min(first, second) - 1]} {ordinal(max(first, second))}, {in_year}"


def _two_digits(text: str) -> str:
    return f"oh {cardinal(text[1])}" if text[0] == "0" else cardinal(text)


def say_times(text: str) -> str:
    text = re.sub(rf"(?i)(\d:\d\d|\d ?[ap]\.?m\.?) ?{DASH} ?(?=\d)", r"\1 to ", text)
    text = re.sub(rf"(?i)\b(\d\d?) ?{DASH} ?(?=\d\d?(?::\d\d| ?[ap]\.?m\b))", r"\1 to ", text)
    text = re.sub(rf"(?<![\w:.,$])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))?{_HALF_DAY}", _half_day, text)
    return re.sub(
        rf"(?<![\w:.])({_CLOCK})(?::([0-5]\d))?(?:(Z)\b|{_HALF_DAY})?(?![\d:]\d|\d)", _clock, text
    )


def _half_day(match: re.Match[str]) -> str:
    minutes = "" if match[2] in (None, "00") else _two_digits(match[2])
    return f"{cardinal(match[1].lstrip('0'))} {minutes} {match[3].upper()}.M"


def _clock(match: re.Match[str]) -> str:
    hour, minutes = match[1].split(":")
    on_the_hour = "o'clock" if 0 < int(hour) <= 12 else "hundred"
    words = f"{cardinal(str(int(hour)))} {on_the_hour if minutes == '00' else _two_digits(minutes)}"
    if minutes == "00" and int(hour) in (0, 24):
        words = "midnight"
    if seconds := int(match[2] or 0):
        words += f" and {cardinal(str(seconds))} second{'s' * (seconds > 1)}"
    return words + " UTC" * bool(match[3]) + (f" {match[4].upper()}.M" if match[4] else "")


def say_years(text: str) -> str:
    text = re.sub(rf"(?<=\d0s) ?{DASH} ?(?=['’]?\d+0s)", " to ", text)
    text = re.sub(r"\b([12]\d\d0)['’]?s\b", lambda match: plural(year(match[1])), text)
    text = re.sub(r"['’](\d0)s\b", lambda match: plural(cardinal(match[1])), text)
    return re.sub(
        rf"(?<![\w.,/])({_YEAR})(?:( ?{DASH} ?|/| to | and )({_YEAR}|(?<=[-–/])\d\d))?{_ENDS}",
        _years,
        text,
    )


def _years(match: re.Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_named = _BEFORE_YEARS.search(before) or re.match(r" (?:BCE?|AD|CE)\b", after)
    if match[3] and not is_named:
        is_named = re.search(r"(?i)\b(?:between|from) $", before)
    is_a_count = _BEFORE_COUNTS.search(before) or _AFTER_COUNTS.match(after)
    if not is_named and (is_a_count or (match[1] < "1300" and not re.search(r"(of |\()$", before))):
        return match[0]
    if not match[3]:
        return year(match[1])
    last = year(match[3]) if len(match[3]) == 4 else _two_digits(match[3])
    return f"{year(match[1])} {'and' if match[2] == ' and ' else 'to'} {last}"
