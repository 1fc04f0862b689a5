"""Keys that stand for decoded media, so that a stage need not be sent what it holds already."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..media import Audio, Video


class MediaMissingError(Exception):
    """Raised in `prepare`. The request then comes again, with all its media."""


@dataclass(frozen=True)
class Keyed:
    """An item of a prompt, as a stage with `takes_media_keys` gets it."""

    key: str
    """Of its content and the prompt's `cache_salt`."""
    content: np.ndarray | Audio | Video | None
    """None if the stage is thought to hold what it made of it."""
    has_sound_track: bool = False

    def require_content(self) -> Any:
        if self.content is None:
            raise MediaMissingError
        return self.content


def keyed(content: np.ndarray | Audio | Video | Keyed, salt: str) -> Keyed:
    if isinstance(content, Keyed):
        return content
    has_sound_track = isinstance(content, Video) and content.audio is not None
    return Keyed(_digest(content, salt), content, has_sound_track)


def _digest(content: np.ndarray | Audio | Video, *facts: Any) -> str:
    if isinstance(content, Video):
        sound = content.audio and _digest(content.audio)
        return _digest(content.frames, content.timestamps, content.duration, sound, *facts)
    if isinstance(content, Audio):
        return _digest(content.samples, content.sample_rate, *facts)
    described = json.dumps([content.shape, content.dtype.str, facts], default=repr)
    digest = hashlib.sha256(described.encode())
    digest.update(np.ascontiguousarray(content).data)
    return digest.hexdigest()


def bytes_in(item: Any) -> int:
    """Of its pixels and samples."""
    if isinstance(item, Keyed):
        return bytes_in(item.content)
    if isinstance(item, Video):
        return item.frames.nbytes + bytes_in(item.audio)
    if isinstance(item, Audio):
        return item.samples.nbytes
    return item.nbytes if isinstance(item, np.ndarray) else 0
