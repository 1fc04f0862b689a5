"""Which of some languages a reply is in."""

from collections.abc import Sequence

ENOUGH_CHARACTERS = 300
"""Text past this is not looked at."""
# In log-probability: how far a language must lead the default, and may trail one not on offer.
_LEAD, _LAG = 6.5, 10.0


class LanguageGuesser:
    def __init__(self, languages: Sequence[str]) -> None:
        """The first is the default. With no other, nothing is loaded."""
        self._default, *self._others = languages
        if self._others:
            from py3langid.langid import MODEL_FILE, LanguageIdentifier

            self._identifier = LanguageIdentifier.from_model_file(MODEL_FILE)

    def guess(self, text: str) -> str:
        """The default, unless the text is clearly in one of the others."""
        if not self._others:
            return self._default
        scores = dict(self._identifier.rank(text[:ENOUGH_CHARACTERS]))
        lowest, highest = min(scores.values()), max(scores.values())
        best = max(self._others, key=lambda language: scores.get(language, lowest))
        score = scores.get(best, lowest)
        is_clear = score - scores.get(self._default, lowest) > _LEAD and highest - score < _LAG
        return best if is_clear else self._default
