"""Sums of money, and numbers with units."""

import re

from .numbers import DASH, FRACTION, NUMBER, amount, cardinal

# One, several, one hundredth, several hundredths.
_DOLLAR = ("dollar", "dollars", "cent", "cents")
_CURRENCIES = {
    "$": _DOLLAR,
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "₽": ("ruble", "rubles", "kopek", "kopeks"),
    "¥": ("yen", "yen"),
    "₩": ("won", "won"),
    "₿": ("bitcoin", "bitcoin"),
    "R$": ("real", "reais"),
    **{
        f"{prefix}$": (f"{country} dollar", f"{country} dollars", "cent", "cents")
        for prefixes, country in [
            ("US", "U.S"),
            ("A AU", "Australian"),
            ("C CA", "Canadian"),
            ("NZ", "New Zealand"),
            ("HK", "Hong Kong"),
            ("S", "Singapore"),
        ]
        for prefix in prefixes.split()
    },
}
_CODES = {"USD": "US$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "CAD": "C$", "AUD": "A$"}
_SCALES = {
    **dict.fromkeys(("k", "thousand"), "thousand"),
    **dict.fromkeys(("m", "mm", "mn", "million"), "million"),
    **dict.fromkeys(("b", "bn", "billion"), "billion"),
    **dict.fromkeys(("t", "tn", "trillion"), "trillion"),
}
_SCALE = r"(?i:[ -]?(?:thousand|[mb]illion|trillion|[mbt]n)|mm|[kmbt]|(?-i: [KMB]))\b"
_SIGN = rf"(?:\b(?:US|AU?|CA?|NZ|HK|S|R)\$|[$€£₹₽¥₩₿]|\b(?:{'|'.join(_CODES)})\b)"
_SUMS = (
    rf"(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?"
    rf"(?:(?:{DASH}| {DASH} |(?: to )(?!{_SIGN})){_SIGN}?"
    rf"(?P<high>{NUMBER})(?![\d%])(?P<high_scale>{_SCALE})?)?"
)
_SIGN_FIRST = re.compile(rf"(?P<sign>{_SIGN}) ?{_SUMS}(?: (?P<code>{'|'.join(_CODES)})\b)?")
_SIGN_LAST = re.compile(rf"(?<![\w.,^/]){_SUMS} ?(?P<sign>{_SIGN})(?! ?\d)(?P<code>)")


def _table(text: str) -> dict[str, tuple[str, str]]:
    """Entries are "symbols: one" or "symbols: one, several"."""
    table: dict[str, tuple[str, str]] = {}
    for entry in text.split(";"):
        symbols, names = entry.split(": ")
        one, _, several = names.partition(", ")
        table |= dict.fromkeys(symbols.split(), (one, several or f"{one}s"))
    return table


def _prefixed(symbol: str, prefixes: str, one: str, several: str = "") -> str:
    names = {"n": "nano", "µ": "micro", "μ": "micro", "m": "milli", "c": "centi", "k": "kilo"}
    names |= {
        "K": "kilo",
        "M": "mega",
        "G": "giga",
        "T": "tera",
        "P": "peta",
        "h": "hecto",
        "-": "",
    }
    return "".join(
        f"{p.strip('-')}{symbol}: {names[p]}{one}, {names[p]}{several or one + 's'};"
        for p in prefixes
    )


_UNITS = _table(
    _prefixed("m", "-nµμmck", "meter")
    + _prefixed("g", "-µμmk", "gram")
    + _prefixed("s", "-nµμm", "second")
    + _prefixed("l", "-m", "liter")
    + _prefixed("L", "-m", "liter")
    + _prefixed("B", "kKMGTP", "byte")
    + _prefixed("bps", "kKMG", "bit per second", "bits per second")
    + _prefixed("Hz", "-kMGT", "hertz", "hertz")
    + _prefixed("W", "-mkMG", "watt")
    + _prefixed("Wh", "-kMGT", "watt hour")
    + _prefixed("V", "-mk", "volt")
    + _prefixed("J", "-kM", "joule")
    + _prefixed("Pa", "-hkMG", "pascal")
    + _prefixed("Ω", "-kM", "ohm")
    + """KiB: kibibyte; MiB: mebibyte; GiB: gibibyte; TiB: tebibyte; Mb: megabit; Gb: gigabit;
    mA: milliamp; mAh: milliamp hour; N: newton; Nm: newton meter; dB: decibel; hp: horsepower,
    horsepower; mol: mole; mmol: millimole; dL: deciliter; mcg: microgram; ha: hectare;
    sec secs: second; min mins: minute; h hr hrs: hour; wk wks: week; mo: month; yr yrs: year;
    ft: foot, feet; yd: yard; mi: mile; lb lbs: pound; oz: ounce; gal: gallon; qt: quart;
    tsp: teaspoon; tbsp Tbsp: tablespoon; kcal: kilocalorie; cal: calorie; px: pixel;
    MP: megapixel; mph: mile per hour, miles per hour; kph kmh: kilometer per hour, kilometers per
    hour; mpg: mile per gallon, miles per gallon; fps: frame per second, frames per second;
    bpm: beat per minute, beats per minute; ppm: part per million, parts per million;
    mmHg: millimeter of mercury, millimeters of mercury; %: percent, percent; ¢: cent; °: degree;
    °C ºC: degree Celsius, degrees Celsius; °F ºF: degree Fahrenheit, degrees Fahrenheit;
    °N: degree north, degrees north; °S: degree south, degrees south;
    °E: degree east, degrees east; °W: degree west, degrees west""".replace("\n   ", "")
)
_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True)).replace("°", "° ?").replace("|° ?|", "|°|")
_POWER = r"\^[23]\b|(?<=m)[23]\b"
_AMOUNT = rf"{FRACTION}|{NUMBER}"
_MEASURE = re.compile(
    rf"(?<![\w.,^/])(?:(?P<low>{_AMOUNT}) ?{DASH} ?)?(?P<high>{_AMOUNT})"
    rf"(?P<scale> (?:thousand|[mb]illion|trillion)\b)?[ -]?(?P<square>sq\.? )?(?P<fluid>fl\.? )?"
    rf"(?P<unit>{_UNIT})(?P<power>{_POWER})?(?![\w'’]|\.[A-Za-z])(?:\.(?= [a-z]))?"
    rf"(?:/(?P<per>{_UNIT})(?P<per_power>{_POWER})?(?!\w)|/(?P<per_word>[a-z]{{3,}}))?"
    rf"(?P<to> ?{DASH} ?(?=\d))?"
)
_RATE = re.compile(
    rf"(?:(?<=\d)|(?<=[a-z]{{3}}))/({_UNIT}|second|minute|hour|day|night|week|month|year|person)\b"
    r"(?![/.]\w)"
)
_POWERS = {"2": "square ", "3": "cubic "}
_BEFORE_DECADES = re.compile(r"(?:\b(?:the|his|her|their|my|y?our|early|late|mid)[ -]|['’])$", re.I)


def _is_adjective(match: re.Match[str]) -> bool:
    """As in "a $5 bill" and "a 2 kg bag"."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    return bool(re.search(r"(?:^An?|\ban?) $", before) and re.match(r" (?!of\b)[A-Za-z]", after))


def say_money(text: str) -> str:
    return _SIGN_LAST.sub(_money, _SIGN_FIRST.sub(_money, text))


def _money(match: re.Match[str]) -> str:
    sign = match["code"] or match["sign"]
    names = _CURRENCIES[_CODES.get(sign, sign)]
    sums = [(match[end], match[f"{end}_scale"]) for end in ("low", "high") if match[end]]
    if any(scale for _, scale in sums) or not any(_has_cents(n, names) for n, _ in sums):
        numbers = [
            f"{cardinal(re.sub(r'[.]00$', '', number))} {_SCALES.get(_bare(scale), '')}"
            for number, scale in sums
        ]
        is_one = numbers == ["one "] or _is_adjective(match)
        words = f"{' to '.join(numbers)} {names[not is_one]}"
    else:
        words = " to ".join(_price(number, names) for number, _ in sums)
    after = match.string[match.end() :]
    return f" {words}" + (" per " if re.match("/[A-Za-z]", after) else " " * after[:1].isalnum())


def _bare(scale: str | None) -> str:
    return (scale or "").strip(" -").lower()


def _has_cents(number: str, names: tuple[str, ...]) -> bool:
    return len(names) > 2 and bool(re.search(r"\.(?!00)\d\d$", number))


def _price(number: str, names: tuple[str, ...]) -> str:
    if not _has_cents(number, names):
        words = cardinal(number.removesuffix(".00") or "0")
        return f"{words} {names[words != 'one']}"
    whole, cents = number.split(".")
    small = f"{cardinal(cents.lstrip('0'))} {names[2 + (cents != '01')]}"
    return f"{_price(whole, names)} and {small}" if whole.strip("0") else small


def say_measures(text: str) -> str:
    text = re.sub(r"\b(\d)['′] ?(\d\d?)(?:[\"″]|'')", r"\1 foot \2", text)
    text = re.sub(
        r"(?<=\d)(?: ?in\.(?= [a-z])|in\b|″)|(?:(?<=ft \d)|(?<=ft \d\d)) in\b", " inches", text
    )
    text = re.sub(rf"(?<![\w.])({NUMBER})(?:([kKMB])(?=\+? [a-z]+(?:s|le)\b)|(bn)\b)", _count, text)
    text = re.sub(r"\b(\d+)(h|m)(?=\d+(?:m|min|s)\b)", r"\1\2 ", text)
    text = re.sub(r"(?<=\dh )(\d+)m\b|\b(\d+)m(?= \d+s\b)", r"\1\2 min", text)
    text = _MEASURE.sub(_measure, text)
    text = re.sub(r"(?<=per )/(\w+)", lambda match: _UNITS.get(match[1], match.groups())[0], text)
    return _RATE.sub(lambda match: f" per {_UNITS.get(match[1], match.groups())[0]}", text)


def _count(match: re.Match[str]) -> str:
    if match[0] in ("4K", "8K", "401k"):
        return match[0]
    return f"{cardinal(match[1])} {_SCALES[_bare(match[2] or match[3])]}"


def _measure(match: re.Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_decade = re.fullmatch(r"[12]\d\d0s", match[0][:5]) or (
        re.match(r"\d0s", match[0])
        and (_BEFORE_DECADES.search(before) or re.search(r"\d0s,?(?: and| or)? $", before))
    )
    is_plural = re.fullmatch("[01]s", match[0]) and re.search(r"[01]s (and|or) [01]s", match.string)
    is_a_term = len(match["unit"]) == 1 and re.match(" ?[=+−×^]", after) and match[0].isalnum()
    if is_decade or is_plural or is_a_term:
        return match[0]
    number = " to ".join(amount(match[end]) for end in ("low", "high") if match[end])
    is_part = bool(re.fullmatch(r"\d+/\d+", match["high"]))
    is_one = (number == "one" and not match["scale"]) or is_part or _is_adjective(match)
    power = "square " if match["square"] else _POWERS.get((match["power"] or " ")[-1], "")
    unit = _UNITS[match["unit"].replace(" ", "")][not is_one]
    words = f"{number}{match['scale'] or ''} {power}{'fluid ' * bool(match['fluid'])}{unit}"
    if match["per"]:
        per, power = _UNITS[match["per"].replace(" ", "")][0], (match["per_power"] or " ")[-1]
        is_rate_of_change = per == "second" and power != " "
        words += (
            " per second squared" if is_rate_of_change else f" per {_POWERS.get(power, '')}{per}"
        )
    elif match["per_word"]:
        words += f" per {match['per_word']}"
    return words + " to " * bool(match["to"])
