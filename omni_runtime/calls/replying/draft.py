"""A request for a reply. No one sees it until a `Reply` takes it on."""

from collections import deque
from dataclasses import replace
from typing import Any

from ...errors import InputError
from ...request.outputs import OmniRequestOutput
from ...request.sampling_params import SamplingParams
from ..ports import Ports
from ..settings import CallSettings
from .messages import comparable


class Draft:
    def __init__(self, ports: Ports, prompt: dict[str, Any], settings: CallSettings) -> None:
        self._ports, self._messages, self._settings = ports, comparable(prompt), settings
        self.deltas: deque[OmniRequestOutput] = deque()
        self.error: Exception | None = None
        self.is_ended = False
        self.prompt_tokens = 0
        self.first_times: dict[str, float] = {}
        """When its first text and its first audio came."""
        self._request = ports.start(prompt, settings, self)

    def serves(self, prompt: dict[str, Any], settings: CallSettings) -> bool:
        return settings == self._settings and comparable(prompt) == self._messages

    def takes_more_than(self, tokens: float) -> bool:
        is_refused = isinstance(self.error, InputError) and self.error.is_too_long
        return is_refused or self.prompt_tokens > tokens

    def on_delta(self, delta: OmniRequestOutput) -> None:
        self.deltas.append(delta)
        self.prompt_tokens = self.prompt_tokens or len(delta.prompt_token_ids or ())
        if delta.text or (delta.audio is not None and len(delta.audio)):
            self.first_times.setdefault(delta.final_output_type, self._ports.now())

    def on_end(self, error: Exception | None) -> None:
        self.is_ended, self.error = True, error

    def drop(self) -> None:
        if not self.is_ended:
            self._ports.abort(self._request)
        self.is_ended = True
        self.deltas.clear()


def only_reading(settings: CallSettings) -> CallSettings:
    """For a draft whose purpose is that the model reads its prompt, and keeps it in its cache."""
    return replace(settings, is_spoken=False, sampling=[SamplingParams(max_tokens=1)])
