"""MiniCPM-o's thinker stage."""

import torch

from omni_runtime.engine.loading.checkpoint import open_weights
from omni_runtime.hub import Repository

from ...families.family import Family
from ...thinker.stage import Thinker
from ..config import own_files

_FILES = [
    "tokenizer.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_PREFIXES = ("llm.", "vpm.", "resampler.", "apm.", "audio_projection_layer.")


class MiniCPMOThinker(Thinker):
    def load_family(self, model: Repository, device: torch.device) -> Family:
        from .family import MiniCPMO  # Checking a deploy file need not import the encoders.

        folder = own_files(model, self.settings.load_format, _FILES)
        weights = open_weights(
            model, self.settings.load_format, _PREFIXES, quantization=self.settings.quantization
        )
        return MiniCPMO(folder, weights, self.settings.dtype, device)
