"""The languages that a caller may name."""

import re
from typing import NamedTuple

from omni_runtime.stage import InputError

AUTO = "auto"
WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


class Language(NamedTuple):
    code: str
    name: str


def find_language(given: str | None) -> Language | None:
    """By a code such as "de" or "pt-BR", its English name or its token. None is to be detected."""
    if not given or given.lower() == AUTO:
        return None
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(given.lower()) or re.split("[-_]", given.lower().strip("<|>"))[0]
    if code not in LANGUAGES:
        raise InputError(
            f"unknown language '{given[:100]}'; give a code such as 'en' or 'zh', or '{AUTO}'"
        )
    return Language(code, name_of(code))


def name_of(code: str) -> str:
    """A fine-tuned checkpoint may have languages of its own."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code).title()
