"""A clip, as the three things that make the flow speak in its voice."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from omni_runtime.media import Audio
from omni_runtime.stage import SAMPLE_RATE

from . import features


@dataclass(frozen=True, eq=False)
class VoicePrompt:
    codes: list[int]
    speaker: torch.Tensor
    mel: torch.Tensor
    """`[frames, 80]`, two frames a code."""


@dataclass(frozen=True)
class VoiceAnalyser:
    tokenise: Callable[[torch.Tensor], list[int]]
    identify: Callable[[np.ndarray], np.ndarray]
    device: torch.device

    def __call__(self, clip: Audio) -> VoicePrompt:
        narrow = features.resampled(clip, features.ANALYSIS_RATE)
        codes = self.tokenise(features.tokenizer_mel(narrow))
        speaker = torch.tensor(self.identify(features.speaker_filterbank(narrow)))
        mel = features.prompt_mel(features.resampled(clip, SAMPLE_RATE), 2 * len(codes))
        return VoicePrompt(codes, speaker.to(self.device), mel.to(self.device))
