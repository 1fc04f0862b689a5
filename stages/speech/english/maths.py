"""Operators and other signs. A dash may be a minus, a range or just a dash."""

import re

from .numbers import DASH, FRACTION, NUMBER

_TERM = (
    rf"[(√]*+ ?-?[$€£]?(?:(?>{NUMBER})[a-z]{{0,2}}|[A-Za-zα-ω]|[a-z]{{2}}(?=\^))(?![A-Za-z'’])"
    r"(?: ?[)!%])*+"
)
_OPERATOR = r" ?[-–−+×÷*/^=<>≤≥≠≈±]=? ?|(?=\()"
_FORMULA = re.compile(rf"(?<![\w'’]){_TERM}(?:(?:{_OPERATOR}){_TERM})+")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ", "0123456789−n")
_SIGNS = {
    **dict.fromkeys(("<=", "≤"), "is less than or equal to"),
    **dict.fromkeys((">=", "≥"), "is greater than or equal to"),
    **dict.fromkeys(("!=", "≠"), "is not equal to"),
    **dict.fromkeys(("->", "=>", "→", "⇒"), "to"),
    **dict.fromkeys(("+/-", "±"), "plus or minus"),
    **dict.fromkeys(("===", "==", "="), "equals"),
    **{"<": "is less than", ">": "is greater than", "≈": "is approximately", "∈": "is in"},
    **{"+": "plus", "−": "minus", "×": "times", "*": "times", "÷": "divided by", "∞": "infinity"},
    **{"√": "the square root of", "∑": "the sum of", "∫": "the integral of", "∏": "the product of"},
    **{"^": "to the power of", "%": "percent", "°": "degrees", "&&": "and", "&": "and", "@": "at"},
    **{"§": "section", "©": "copyright", "~": "", "$": "", "·": ",", "←": ","},
}
_SIGN = re.compile("|".join(map(re.escape, sorted(_SIGNS, key=len, reverse=True))))


def mark_operators(text: str) -> str:
    """Gives each operator a sign that means nothing else, while its numbers are still digits."""
    text = re.sub("[⁰¹²³⁴-⁹⁻ⁿ]+", _superscript, text)
    text = re.sub(r"(?<=[\w)])(?:\*\*| \*\* )(?=[\w(])", "^", text)
    text = re.sub(r"(?<=\d)[eE](?:\+|(-))?(?=\d{1,3}\b)(?<![a-f\d]{4}[eE])", _exponent, text)
    text = re.sub(r"(?<=\d)x(?=\d)(?<!\b0x)|(?<=\d) x (?=\d)", _by_or_times, text)
    text = re.sub(r"(?<=[\w)]) ?[·⋅] ?(?=[\d(])", " × ", text)
    text = _FORMULA.sub(_formula, text)
    text = re.sub(r"(?:(?<![\w)%°.,/+–-])|(?<=\^))[-–](?=[$€£]?\.?\d)", "−", text)
    text = re.sub(r"(?<=\d)[x×](?= (?:[a-z]+er|more|less|as|the)\b)", " times", text)
    text = re.sub(
        r"(?:~|(?<![\w)] )(?<![\w)])≈|(?<=\bis )≈) ?(?=[$€£−]?\d)",
        lambda m: _tilde(text[: m.start()]),
        text,
    )
    text = re.sub(r"(?:^|(?<=[(,:])|(?<=[a-z,:]{2} ))([<>])(?=[$€£]?\d)", _bound, text)
    return re.sub(r"#(?=\d+\b)", " number ", text)


def _exponent(match: re.Match[str]) -> str:
    return " × 10^" + "−" * bool(match[1])


def _by_or_times(match: re.Match[str]) -> str:
    return " × " if re.search(r"=|\b(?:is|equals) \d+\W*$|\d\?", match.string) else " by "


def _bound(match: re.Match[str]) -> str:
    """With nothing on its left to compare, as in "in <5 minutes"."""
    return " less than " if match[1] == "<" else " more than "


def _tilde(before: str) -> str:
    return "–" if before[-1:].isdecimal() else " about "


def _formula(match: re.Match[str]) -> str:
    text = match[0]
    pair = re.fullmatch(r"\(?(\d+) [-–] (\d+)\)?", text)
    is_difference = pair and (
        (len(pair[1]), pair[1]) >= (len(pair[2]), pair[2])
        or re.match(r"\?| (?:is|equals)\b", match.string[match.end() :])
    )
    is_algebra = re.search(r"(?<![A-Za-z])[a-z] - |\d - \d*[nxyz]\b", text)
    if is_difference or is_algebra or re.search(r"[+×÷*^=<>≤≥≠≈±√−]| / ", text):
        text = re.sub(r"(?<=[\w)])!(?= ?[^\w\s=]| =)", " factorial", re.sub("[-–]", "−", text))
        text = re.sub(r" / |(?<![\dgm])/|(?<=\d)/(?!\d)", " ÷ ", text)
        text = re.sub(r"(?<=[\d)])\(", " × (", text)
        # Alone, "a" would be read as the article.
        text = re.sub(r"(?<![A-Za-z])a(?![A-Za-z])", "A", text)
    return text


def say_ratios(text: str) -> str:
    """Numbers with a colon between, or with a slash that makes no fraction."""
    text = re.sub(r"(?<=\d):(?=\d)", " to ", text)
    text = re.sub(r"\b(24/7|9/11|50/50|20/20)\b", lambda match: match[0].replace("/", " "), text)
    return re.sub(rf"(?<![\w/.,]){NUMBER}/(?>{NUMBER})(?!/)", _ratio, text)


def _ratio(match: re.Match[str]) -> str:
    is_fraction = re.fullmatch(FRACTION, match[0])
    is_rating = re.search(r"(?i)\b(?:rat(?:ed|ing)|scor|stars|give|gave)", match.string)
    if match[0].endswith(("/5", "/10", "/100")) and (is_rating or not is_fraction):
        return match[0].replace("/", " out of ")
    return match[0] if is_fraction else match[0].replace("/", " over ")


def say_ranges(text: str) -> str:
    """Two numbers with a dash between are a range or a score, and more are a code."""
    return re.sub(
        rf"(?<![\w.,-])({NUMBER}(?:st|nd|rd|th)?) ?{DASH} ?(?={NUMBER}(?![-\d]*-\d))",
        r"\1 to ",
        text,
    )


def say_signs(text: str) -> str:
    text = re.sub(r"\^ ?(two|three)\b(?! (?:point|hundred|thousand))", _named_power, text)
    text = re.sub(r"\b([A-G])#", r"\1 sharp", text).replace("#", " ")
    text = re.sub(r"\b[A-Z]{2}(?=&[A-Z]\b)", lambda match: ".".join(match[0]), text)
    text = re.sub(r"</?([A-Za-z][\w ,]*)(?<=\w)/?>", r" \1 ", text)  # As in "List<String>".
    text = re.sub(r"(?<![\w)])\*+(?! )|(?<=\S)\*+(?![\w(])", " ", text)  # Stray marks.
    text = re.sub(r"[-=*]{4,}|-{3}|(?<= )--(?= )", ",", text)
    text = re.sub(r"(?<=[A-Za-z]{2}) ?> ?(?=[A-Z][a-z])", ", ", text)
    return _SIGN.sub(lambda match: f" {_SIGNS[match[0]]} ", text)


def _superscript(match: re.Match[str]) -> str:
    is_footnote = re.search(r"(?:[.,]|[A-Za-z]{4})$", match.string[: match.start()])
    return "" if is_footnote else "^" + match[0].translate(_SUPERSCRIPTS)


def _named_power(match: re.Match[str]) -> str:
    return " squared" if match[1] == "two" else " cubed"
