"""Llama 3.2 Vision: an image takes one token, and some layers attend to its encoder's states."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import MllamaModel
from transformers.models.mllama import processing_mllama

from omni_runtime.engine.sequence import CrossSpan, Sequence
from omni_runtime.stage import Prompt

from .family import Look, MediaItem, ModelInput, Rows
from .llava_onevision import LLAVA_RENAMES
from .modules import IN_EIGHT_BITS, channels_first
from .text_config import decoder_config
from .transformers_family import TransformersFamily, text_of, tool_variables

_INPUT_ONLY_TOKENS = 8  # The image's is among them.


@dataclass(eq=False)
class _Tiles(MediaItem):
    num_tiles: int
    """The encoder pads them to the most that an image can have."""


class Mllama(TransformersFamily):
    renames = LLAVA_RENAMES

    def load_model(self) -> None:
        config = self.config
        self.use_markers(image=config.image_token_id)
        text_config = decoder_config(config.text_config)
        self.load_decoder(replace(text_config, input_only_tokens=_INPUT_ONLY_TOKENS), tied=False)
        self._encoder = self.load_encoder(MllamaModel, config)

    def render(self, messages: list[dict[str, Any]], options: dict[str, Any], spoken: bool) -> str:
        """The published template would print a system message's list of parts as it is.

        So it would a tool's result, and the message in which it sets the tools.
        """
        variables = tool_variables(messages, options)
        if variables or any("tool_calls" in message for message in messages):
            turns = [self._as_text(message) for message in messages]
        else:
            turns = [text_of(m) if _is_plain_system(m) else m for m in messages]
        return self.apply_template(turns, **variables)

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        runs = groupby(message["content"], lambda part: part["type"])
        texts = (
            text_of({"content": list(parts)})["content"]
            if kind == "text"
            else self.markers[kind] * len(list(parts))
            for kind, parts in runs
        )
        return message | {"content": "".join(texts)}

    def looks(self, pixels: np.ndarray, options: dict[str, Any], detail: str) -> list[Look]:
        return [Look({"one_tile": detail == "low"})]

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        processor = self.processor.image_processor
        if options["one_tile"]:  # The processor takes the fewest tiles that hold the image.
            image = Image.fromarray(content)
            image.thumbnail((processor.size["height"],) * 2)
            content = np.asarray(image)
        inputs = processor([[channels_first(content)]], return_tensors="pt", **IN_EIGHT_BITS)
        num_tiles = inputs["num_tiles"][0][0]
        tiles = inputs["pixel_values"][0, 0, :num_tiles].to(torch.uint8)
        shape = {key: inputs[key] for key in ("aspect_ratio_ids", "aspect_ratio_mask")}
        return _Tiles(self.markers["image"], 1, [partial(self._encode, tiles, shape)], num_tiles)

    def _encode(self, tiles: torch.Tensor, shape: dict[str, torch.Tensor]) -> torch.Tensor:
        pixels = self.for_encoder(self.processor.image_processor, tiles)
        most_tiles = shape["aspect_ratio_mask"].shape[2]
        padding = pixels.new_zeros(most_tiles - len(tiles), *tiles.shape[1:])
        shape = {key: value.to(pixels.device) for key, value in shape.items()}
        states = self._encoder.vision_model(torch.cat([pixels, padding])[None, None], **shape)
        return self._encoder.multi_modal_projector(states.last_hidden_state).flatten(0, -2)

    def assemble(self, prompt: Prompt, items: dict[str, list[MediaItem]]) -> ModelInput:
        if prompt.text is not None:
            start, marker = self.processor.bos_token, self.markers["image"]
            text = processing_mllama.build_string_from_input(prompt.text, start, marker)
            prompt = replace(prompt, text=text)
        return super().assemble(prompt, items)

    def attach(self, sequence: Sequence, model_input: ModelInput, rows: Rows) -> None:
        if not rows:
            return
        sequence.cross_states = [states for (states,) in rows]
        size, patches = len(rows[0][0]), self._encoder.vision_model.num_patches
        own = [
            range(index * size, index * size + item.num_tiles * patches)
            for index, (item, _) in enumerate(model_input.placed)
            if isinstance(item, _Tiles)
        ]
        # Tokens ahead of the first image see every tile, padding included, as in transformers.
        sequence.cross_spans = [CrossSpan(0, [range(len(rows) * size)], with_mlp=False)]
        image_id = self.placeholder_ids["image"]
        reach = processing_mllama.get_cross_attention_token_mask(sequence.token_ids, image_id)
        for start, _ in reach:
            spans = zip(own, reach, strict=True)
            visible = [tiles for tiles, (a, b) in spans if a <= start and not 0 <= b <= start]
            sequence.cross_spans.append(CrossSpan(start, visible))


def _is_plain_system(message: dict[str, Any]) -> bool:
    return message["role"] == "system" and all("text" in part for part in message["content"])
