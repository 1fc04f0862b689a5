"""English written forms in words, as a newsreader would say them.

Each step rewrites the forms that it knows, so the more specific ones come first.
"""

import re
import unicodedata

from .addresses import say_addresses, say_phone_numbers
from .dates import say_dates, say_times, say_years
from .maths import mark_operators, say_ranges, say_ratios, say_signs
from .names import say_abbreviations, say_initials, say_roman_numerals
from .numbers import join_digit_groups, say_numbers
from .quantities import say_measures, say_money

_STEPS = (
    say_addresses,
    say_abbreviations,
    say_phone_numbers,
    join_digit_groups,
    say_dates,
    say_times,
    say_ratios,
    mark_operators,
    say_money,
    say_measures,
    say_years,
    say_ranges,
    say_roman_numerals,
    say_numbers,
    say_signs,
    say_initials,
)


def in_english_words(text: str) -> str:
    text = re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), text)
    for step in _STEPS:
        text = " ".join(step(text).split())
    return text
