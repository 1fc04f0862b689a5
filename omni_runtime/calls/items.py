"""The entries of a call's conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..stage import Mark


@dataclass(frozen=True, eq=False)
class Part:
    """A piece of a message. It never changes, so an event can carry it to another thread."""

    kind: Literal["text", "image", "audio"]
    text: str | None = None
    """Of audio, its words: None until they are known."""
    media: Any = None
    """An image as `Call.checked_image` gives it, or `Audio`. None once it has been let go."""
    detail: str | None = None


@dataclass(frozen=True)
class Speech:
    """A spoken reply as it was made, however much of it was then played."""

    text: str
    marks: Sequence[Mark]
    num_samples: int
    speed: float = 1


@dataclass(frozen=True, eq=False)
class Item:
    """A message, a call of a tool, or that call's result."""

    id: str
    kind: Literal["message", "tool_call", "tool_result"] = "message"
    role: Literal["system", "user", "assistant"] = "user"
    parts: tuple[Part, ...] = ()
    call_id: str = ""
    name: str = ""
    text: str = ""
    """A call's arguments, or a result."""
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    speech: Speech | None = None

    @property
    def is_only_pictures(self) -> bool:
        """Such as a camera's frame. It belongs to the next turn, and asks nothing by itself."""
        return bool(self.parts) and all(part.kind == "image" for part in self.parts)

    @property
    def is_spent(self) -> bool:
        """Whether it was only pictures, and they have been let go."""
        return self.is_only_pictures and all(part.media is None for part in self.parts)

    @property
    def words(self) -> str:
        return " ".join(part.text for part in self.parts if part.text)
