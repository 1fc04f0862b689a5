"""What all the calls of one engine share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..coordinator import Coordinator
from ..deploy.schema import DeployConfig
from ..media.voice_activity import VoiceDetector
from ..request.prompts import ParsedPrompt
from ..request.sampling_params import SamplingParams
from .conversation import Room
from .listening.end_of_turn import EndOfTurn
from .settings import CallSettings

if TYPE_CHECKING:
    from .driver import CallDriver

# There, each token of a reply takes longer the more there are before it.
_CPU_HISTORY_TOKENS = 2048


@dataclass(eq=False)
class Switchboard:
    config: DeployConfig
    coordinator: Coordinator
    room: Room
    drivers: set["CallDriver"] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.end_of_turn = EndOfTurn(self.config.pipeline.turn_model)

    @cached_property
    def detector(self) -> VoiceDetector:
        return VoiceDetector()

    def close(self) -> None:
        for driver in list(self.drivers):
            driver.close(is_engine_closed=True)


def room_for_calls(
    config: DeployConfig, first: Mapping[str, Any], is_on_cpu: bool, can_transcribe: bool
) -> Room:
    """`first` is the status of the first stage."""
    limits, keys = config.stages[0].limit_mm_per_prompt, config.pipeline
    return Room(
        images=min(limits.image, keys.call_images),
        clips=0 if first["transcript_limits"] else limits.audio,
        tokens=first["context_tokens"] or math.inf,
        history_tokens=keys.call_history_tokens or (_CPU_HISTORY_TOKENS if is_on_cpu else math.inf),
        can_transcribe=can_transcribe,
    )


Check = Callable[[Mapping[str, Any], CallSettings], tuple[ParsedPrompt, list[SamplingParams]]]
"""Makes a request of a prompt and a call's settings, or raises `InputError`."""
