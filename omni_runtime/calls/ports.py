"""All that a call's logic needs of the world. A simulation can stand in for it."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import numpy as np

from ..request.outputs import OmniRequestOutput
from .events import CallEvent
from .listening.turn_taking import Frame
from .settings import CallSettings


class Listener(Protocol):
    """Of one request. Its methods are called on the call's thread, and never after `abort`."""

    def on_delta(self, delta: OmniRequestOutput) -> None: ...

    def on_end(self, error: Exception | None) -> None: ...


class Ports(Protocol):
    def start(
        self, prompt: Mapping[str, Any], settings: CallSettings, listener: Listener
    ) -> Hashable:
        """Begin a request. Even a refusal comes later, through the listener."""

    def abort(self, request: Hashable) -> None: ...

    def judge(self, samples: np.ndarray, on_verdict: Callable[[bool | None], None]) -> None:
        """Ask whether this speech sounds finished. The answer comes later."""

    def rest_of_sound(self) -> list[Frame]:
        """What was sent and has not filled a frame yet."""

    def emit(self, event: CallEvent) -> None: ...

    def note(self, name: str, began: float, ended: float) -> None:
        """A part of a reply's delay, for the profile."""

    def now(self) -> float:
        """The clock. It measures delays, and tells a recording from a live caller."""

    def new_id(self, prefix: str) -> str: ...
