"""LaTeX's commonest commands as ordinary signs, which each language reads in its own way."""

import re
import unicodedata

_SIGNS = {
    **dict.fromkeys(("times", "cdot", "ast"), "×"),
    **dict.fromkeys(("le", "leq"), "≤"),
    **dict.fromkeys(("ge", "geq"), "≥"),
    **dict.fromkeys(("ne", "neq"), "≠"),
    **dict.fromkeys(("approx", "sim"), "≈"),
    **dict.fromkeys(("to", "rightarrow", "Rightarrow", "implies"), "→"),
    **dict.fromkeys(("dots", "ldots", "cdots", "quad", "qquad"), ","),
    **{"div": "÷", "pm": "±", "lt": "<", "gt": ">", "infty": "∞", "sqrt": "√", "sum": "∑"},
    **{"int": "∫", "prod": "∏", "in": "∈", "lambda": "λ"},
}
_LAYOUT = re.compile(
    r"\\(?:begin|end)\{\w+\*?\}"
    r"|\\(?:left|right|text(?:bf|it|rm)?|math(?:bf|rm|bb|cal|it)|boxed|displaystyle|operatorname)\b"
)
_GROUP = r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_FRACTION = re.compile(rf"\\[dt]?frac{_GROUP}{_GROUP}")
_LIMITS = re.compile(r"(\\(?:sum|int|prod))\s*(\{[^{}]*\}|\w)\^(\{[^{}]*\}|\\?\w+)")
_COMMAND = re.compile(r"\\([A-Za-z]+)")
# As in Pandoc, so that "$5 and $6" is no formula. Nor is "$5, or 4$", which has a word in it.
_DOLLARS = re.compile(r"\$\$|\$(?!\s)((?:(?![ ][a-z]{2,}[ ])[^$])*[^\s$])\$(?!\d)")


def without_latex(text: str) -> str:
    text = _DOLLARS.sub(lambda match: match[1] or " ", text)
    text = re.sub(r"\^\{?\\circ\}?", "°", _LAYOUT.sub(" ", text))
    text = _LIMITS.sub(r"\1 \2 → \3, ", text)
    text = _FRACTION.sub(_fraction, _FRACTION.sub(_fraction, text))
    text = _COMMAND.sub(lambda match: f" {_sign(match[1])} ", text)
    return " ".join(re.sub(r"[\\{}]", " ", text).split())


def _fraction(match: re.Match[str]) -> str:
    above, below = match.groups()
    return f" {above}/{below} " if (above + below).isdecimal() else f" ({above}) ÷ ({below}) "


def _sign(command: str) -> str:
    try:
        return _SIGNS.get(command) or unicodedata.lookup(f"GREEK SMALL LETTER {command}")
    except KeyError:
        return command
