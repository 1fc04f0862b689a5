"""What the thinker needs to know of one family of vision-language models."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer

from omni_runtime.engine.checkpoint import Checkpoint
from omni_runtime.engine.decoder import Decoder
from omni_runtime.stage import ConfigError, Prompt

# By `model_type`. Strings, so that only the chosen family is imported.
_FAMILIES = {"smolvlm": "smolvlm:SmolVLM"}


@dataclass(frozen=True)
class ModelInput:
    token_ids: list[int]
    encode_media: Callable[[], Iterator[tuple[int, torch.Tensor]]]
    """Runs the encoders, a piece at a time, giving a position and the embeddings from there on."""


class Family(ABC):
    markers: ClassVar[dict[str, str]]
    """What stands for an image or a video in a verbatim prompt."""
    chat_markers: ClassVar[tuple[str, ...]]
    """A bare string that holds one of these is already in the chat format."""

    decoder: Decoder
    tokenizer: Tokenizer

    @abstractmethod
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
    ) -> None: ...

    @abstractmethod
    def render(self, messages: list[dict[str, Any]]) -> str:
        """Apply the chat template, ending where the assistant's reply begins."""

    @abstractmethod
    def process(self, prompt: Prompt) -> ModelInput:
        """Tokenise verbatim text or token ids, making room for the images and videos."""


def find_family(model_type: str) -> type[Family]:
    if model_type not in _FAMILIES:
        raise ConfigError(
            f"the thinker does not support the model_type '{model_type}', "
            f"only {', '.join(sorted(_FAMILIES))}"
        )
    module, name = _FAMILIES[model_type].split(":")
    return getattr(importlib.import_module(f".{module}", __package__), name)
