"""Writes each reply of a call as a .txt and a .wav."""

import uuid
from pathlib import Path

import numpy as np

from ... import CallEvent, CompletionOutput, OmniRequestOutput
from ...request.outputs import audio_output


class ReplyFiles:
    """The names begin with a random id, so they are no other file's."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._id = folder, uuid.uuid4().hex[:12]
        self._turn, self._text = 0, ""
        self._sound: list[np.ndarray] = []

    def add(self, event: CallEvent) -> None:
        if event.type == "text":
            self._turn, self._text = event.turn, self._text + event.text
        elif event.audio is not None:
            self._sound.append(event.audio.numpy())

    def save(self) -> list[Path]:
        """What was added since the last time."""
        parts = {".txt": CompletionOutput(text=self._text)} if self._text else {}
        if self._sound:
            parts[".wav"] = CompletionOutput(multimodal_output=audio_output(self._sound))
        self._text, self._sound = "", []
        path = self._folder / f"{self._id}-{self._turn + 1:03}"
        return [
            OmniRequestOutput(path.name, 0, "reply", [part]).save(path.with_suffix(suffix))
            for suffix, part in parts.items()
        ]
