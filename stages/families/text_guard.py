"""Keeps users' text from being read as control tokens or media markers."""

import re
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer, normalizers

# A Unicode noncharacter, reserved for a program's internal use.
_BREAK = "\ufdd0"


class TextGuard:
    """A tokenizer looks for control tokens before it normalises. So a break character inside
    one hides it, and a normaliser that deletes the break leaves the text as it was written.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        added = list(tokenizer.get_added_tokens_decoder().values())
        # The few that are looked for after normalising are declared again, to be looked for before.
        for t in added:
            if t.normalized and (t.special or t.content[0] + t.content[-1] == "<>"):
                again = AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                (tokenizer.add_special_tokens if t.special else tokenizer.add_tokens)([again])
        steps = [normalizers.Replace(_BREAK, ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        spellings = [*markers, *(token.content for token in added)]
        # Every opening character is broken, as a token could be split over two message parts.
        self._breaks = {
            ord(word[0]): word[0] + _BREAK for word in spellings if not word[0].isspace()
        }

    def protect(self, text: str) -> str:
        return text.translate(self._breaks)


def exposed(protected: str, tokens: Iterable[str]) -> str:
    """The text with these tokens made whole again."""
    for token in tokens:
        protected = re.sub(f"{_BREAK}?".join(map(re.escape, token)), token, protected)
    return protected
