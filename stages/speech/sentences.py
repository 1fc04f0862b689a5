"""Cuts a text into sentences as it arrives, and leaves every character as it is."""

from .pieces import Pause, pause_between

_MAX_CHARACTERS = 300
_MIN_CHARACTERS = _MAX_CHARACTERS // 3  # Of a part of a sentence that is too long.


class Sentences:
    """It reads a character at a time, so the cuts cannot depend on how the text arrived."""

    def __init__(self) -> None:
        self._text = ""
        self._pauses: list[Pause] = []
        """Before each character."""

    def feed(self, text: str, last: bool = False) -> list[str]:
        """Those that this text completes, each with the space that follows it."""
        sentences = []
        for character in text:
            pause = Pause.NONE if character.isspace() else pause_between(self._text, character)
            self._text += character
            self._pauses.append(pause)
            if pause >= Pause.BEFORE_MARKS and any(map(str.isalnum, self._text[:-1])):
                sentences.append(self._take(len(self._text) - 1))
            elif len(self._text) > _MAX_CHARACTERS:
                places = range(_MAX_CHARACTERS, _MIN_CHARACTERS, -1)
                sentences.append(self._take(max(places, key=self._pauses.__getitem__)))
        return [*sentences, self._take(len(self._text))] if last and self._text else sentences

    def _take(self, count: int) -> str:
        taken, self._text, self._pauses = (
            self._text[:count],
            self._text[count:],
            self._pauses[count:],
        )
        return taken
