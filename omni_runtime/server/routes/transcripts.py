"""The words of recent spoken replies. OpenAI's clients send only a reply's id back."""

import sys
import time
from collections import OrderedDict

LIFETIME_S = 24 * 3600
_ENTRY_BYTES = 300


class Transcripts:
    """Past `max_bytes`, those that were used longest ago are forgotten."""

    def __init__(self, max_bytes: int = 64_000_000) -> None:
        self._entries: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._room = max_bytes

    def keep(self, audio_id: str, text: str) -> None:
        self._entries[audio_id] = text, time.monotonic() + LIFETIME_S
        self._room -= _size(text)
        while self._room < 0:
            _, (oldest, _) = self._entries.popitem(last=False)
            self._room += _size(oldest)

    def find(self, audio_id: str) -> str | None:
        text, expiry = self._entries.get(audio_id, ("", -1.0))
        if expiry < time.monotonic():
            return None
        self._entries.move_to_end(audio_id)
        return text


def _size(text: str) -> int:
    return sys.getsizeof(text) + _ENTRY_BYTES
