"""Idefics3: a SigLIP encoder over square tiles, in front of a Llama."""

import hashlib
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import Idefics3Model

from omni_runtime.stage import InputError

from .family import Look, MediaItem
from .fine_print import legible_edge
from .modules import IN_EIGHT_BITS, channels_first
from .text_config import decoder_config
from .transformers_family import TransformersFamily

_MAX_SIDE = 4096  # The processor's own limit for `longest_edge`.


class Idefics3(TransformersFamily):
    processor_keys = ("do_image_splitting", "size")
    item_keys: ClassVar = {"image": processor_keys}
    model_class: ClassVar[Any] = Idefics3Model

    def load_model(self) -> None:
        config = self.config
        self.use_markers(image=config.image_token_id)
        text_config = decoder_config(config.text_config)
        self.load_decoder(text_config, config.tie_word_embeddings, "model.text_model.")
        self._encoder = self.load_encoder(self.model_class, config, without="text_model")

    def check_options(self, options: dict[str, Any]) -> None:
        """The processor would resize to any `height` and `width`, whatever memory that takes."""
        super().check_options(options)
        if options.get("do_image_splitting") not in (None, True, False, "auto"):
            raise InputError(
                "mm_processor_kwargs: do_image_splitting must be true, false or 'auto', not "
                f"{options['do_image_splitting']!r}"
            )
        size = options.get("size") or {}
        if not isinstance(size, dict) or not all(
            isinstance(side, int) and 1 <= side <= _MAX_SIDE for side in size.values()
        ):
            raise InputError(
                f"mm_processor_kwargs: size must be like {{'longest_edge': 1024}}, with at most "
                f"{_MAX_SIDE} pixels, not {size!r}"
            )

    def looks(self, pixels: np.ndarray, options: dict[str, Any], detail: str) -> list[Look]:
        processor = self.processor.image_processor
        options = {"low": {"do_image_splitting": False}, "high": {}}.get(detail, options)
        options = {key: value for key, value in options.items() if value not in (None, {})}
        tile = processor.max_image_size["longest_edge"]
        edge = (options.get("size") or processor.size).get("longest_edge") or 0
        must_split, closest_edge = False, 0  # Tiles are added up to that edge, as room allows.
        if options.get("do_image_splitting") == "auto":
            closest_edge = edge and min(edge, math.ceil(legible_edge(pixels, tile, edge)))
        elif "do_image_splitting" in options or not edge:
            must_split = bool(options.get("do_image_splitting", processor.do_image_splitting))
        elif processor.do_image_splitting:
            closest_edge = edge
        chosen = [options | {"do_image_splitting": must_split}] + [
            {"do_image_splitting": True, "size": {"longest_edge": min(side + tile, edge)}}
            for side in range(tile, closest_edge, tile)
        ]
        return [Look(each, self._num_tokens(pixels, each) if edge else 0) for each in chosen]

    def _num_tokens(self, pixels: np.ndarray, options: dict[str, Any]) -> int:
        processor = self.processor.image_processor
        tile = processor.max_image_size["longest_edge"]
        # The processor's count is right only for an edge of whole tiles, which it then resizes to.
        edge = -(-options.get("size", processor.size).get("longest_edge") // tile) * tile
        options = options | {"size": {"longest_edge": edge}}
        _, rows, columns = processor.get_number_of_image_patches(*pixels.shape[:2], options)
        grid = {"rows": [[rows]], "cols": [[columns]]}
        return len(self.tokenise(self.processor.replace_image_token(grid, 0)))

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        processor, images = self.processor.image_processor, [[channels_first(content)]]
        keywords = IN_EIGHT_BITS | {"do_pad": False, "return_row_col_info": True} | options
        try:
            inputs = processor(images, **keywords)
        except Exception as error:  # Its checks raise several unrelated types.
            raise InputError(f"cannot prepare it with {options}: {error}") from error
        return self.tiled(processor, inputs, self.processor.replace_image_token(inputs, 0))

    def tiled(self, processor: Any, inputs: Any, text: str) -> MediaItem:
        """Equal tiles, such as a page's blank ones or a still video's frames, are encoded once."""
        encoders: dict[bytes, Callable[[], torch.Tensor]] = {}
        pieces = []
        for tile in inputs["pixel_values"][0]:
            key = hashlib.sha256(tile.permute(1, 2, 0).contiguous().numpy()).digest()
            pieces.append(encoders.setdefault(key, cache(partial(self._encode, processor, tile))))
        return MediaItem(text, text.count(self.markers["image"]), pieces)

    def _encode(self, processor: Any, tile: torch.Tensor) -> torch.Tensor:
        features = self._encoder.vision_model(self.for_encoder(processor, tile)[None])
        return self._encoder.connector(features.last_hidden_state)[0]
