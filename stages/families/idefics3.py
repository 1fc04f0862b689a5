"""Idefics3: a SigLIP encoder over square tiles, in front of a Llama."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import Idefics3Model

from omni_runtime.engine.weights import Weights
from omni_runtime.stage import InputError

from ..family import MediaItem
from .base import TransformersFamily
from .modules import IN_EIGHT_BITS, channels_first
from .text_config import decoder_config

_MAX_SIDE = 4096  # The processor's own limit for `longest_edge`.


class Idefics3(TransformersFamily):
    processor_keys = ("do_image_splitting", "size")
    item_keys: ClassVar = {"image": processor_keys}
    model_class: ClassVar[Any] = Idefics3Model

    def __init__(self, folder: Path, weights: Weights, dtype: str, device: torch.device) -> None:
        super().__init__(folder, weights, dtype, device)
        config = self.config
        self.use_markers(image=config.image_token_id)
        self.load_decoder(
            decoder_config(config.text_config), "model.text_model.", config.tie_word_embeddings
        )
        self._encoder = self.load(self.model_class, config, "model.", without="text_model")

    def check_options(self, options: dict[str, Any]) -> None:
        """The processor would resize to any `height` and `width`, whatever memory that takes."""
        super().check_options(options)
        size = options.get("size") or {}
        if not isinstance(size, dict) or not all(
            isinstance(side, int) and 1 <= side <= _MAX_SIDE for side in size.values()
        ):
            raise InputError(
                f"mm_processor_kwargs: size must be like {{'longest_edge': 1024}}, with at most "
                f"{_MAX_SIDE} pixels, not {size!r}"
            )

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        processor = self.processor.image_processor
        try:
            inputs = processor(
                [[channels_first(content)]],
                return_row_col_info=True,
                do_pad=False,
                **IN_EIGHT_BITS | options,
            )
        except Exception as error:  # Its checks raise several unrelated types.
            raise InputError(f"cannot prepare it with {options}: {error}") from error
        return self.tiled(processor, inputs, self.processor.replace_image_token(inputs, 0))

    def tiled(self, processor: Any, inputs: Any, text: str) -> MediaItem:
        tiles = [partial(self._encode, processor, tile) for tile in inputs["pixel_values"][0]]
        return MediaItem(text, text.count(self.markers["image"]), tiles)

    def _encode(self, processor: Any, tile: torch.Tensor) -> torch.Tensor:
        features = self._encoder.vision_model(self.for_encoder(processor, tile)[None])
        return self._encoder.connector(features.last_hidden_state)[0]
