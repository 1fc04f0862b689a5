"""LLaVA-OneVision: SigLIP over a grid of tiles that suits the image's shape, in front of Qwen2."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import BaseImageProcessor, LlavaOnevisionModel

from omni_runtime.media import Video
from omni_runtime.stage import Prompt

from .family import Look, MediaItem, Pieces
from .modules import IN_EIGHT_BITS, channels_first
from .text_config import decoder_config
from .transformers_family import TransformersFamily

LLAVA_RENAMES = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
    (r"^(?!model\.|lm_head\.)", "model."),
)
# Padded to a square, a thinner image than this would be a line of less than a pixel.
_MAX_ASPECT = 400


class LlavaOneVision(TransformersFamily):
    renames = (*LLAVA_RENAMES, (r"^model\.vision_tower\.vision_model\.", "model.vision_tower."))

    def load_model(self) -> None:
        config = self.config
        self.use_markers(image=config.image_token_id, video=config.video_token_id)
        self.load_decoder(decoder_config(config.text_config), config.tie_word_embeddings)
        self._encoder = self.load_encoder(LlavaOnevisionModel, config)

    def item_options(self, kind: str, prompt: Prompt) -> dict[str, Any]:
        """An image is cut into tiles only if it is the prompt's only one."""
        return {"alone": len(prompt.media["image"]) == 1} if kind == "image" else {}

    def looks(self, pixels: np.ndarray, options: dict[str, Any], detail: str) -> list[Look]:
        return [Look({"alone": False} if detail == "low" else options)]

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        if kind == "video":
            return self._video(content)
        image, processor = _not_too_thin(channels_first(content)), self.processor.image_processor
        # The processor's own call would count the images, and here it sees just one.
        inputs = BaseImageProcessor.preprocess(
            processor, [image], [1 if options["alone"] else 2], do_pad=False, **IN_EIGHT_BITS
        )
        text = self.processor.replace_image_token(inputs, 0)
        encoded: list[torch.Tensor] = []

        def encode(index: int) -> torch.Tensor:
            """The rows run across tiles, so the last piece gives them all."""
            encoded[index:] = [self._tile(tiles[index])]
            if len(encoded) < len(tiles):
                return encoded[0][:0]
            newline, aspect = self._encoder.image_newline, self.config.vision_aspect_ratio
            (packed,), _ = self._encoder.pack_image_features(
                [torch.stack(encoded)], inputs["image_sizes"], newline, aspect
            )
            return packed

        tiles = inputs["pixel_values"][0]
        pieces: Pieces = [partial(encode, index) for index in range(len(tiles))]
        return MediaItem(text, text.count(self.markers["image"]), pieces)

    def _tile(self, tile: torch.Tensor) -> torch.Tensor:
        pixels = self.for_encoder(self.processor.image_processor, tile)[None]
        # As one of two images, it is taken as a single tile, followed by a newline row.
        features = self._encoder.get_image_features(pixels, [tile.shape[1:]], batch_num_images=[2])
        return features.pooler_output[0][:-1]

    def _video(self, video: Video) -> MediaItem:
        processor = self.processor.video_processor
        inputs = processor([channels_first(video.frames)], do_sample_frames=False, **IN_EIGHT_BITS)

        def encode(frame: torch.Tensor, is_last: bool) -> torch.Tensor:
            pixels = self.for_encoder(processor, frame)[None, None]
            rows = self._encoder.get_video_features(pixels).pooler_output[0]
            return rows if is_last else rows[:-1]  # Only the whole video ends with a newline row.

        frames = inputs["pixel_values_videos"][0]
        text = self.processor.replace_video_token(inputs, 0)
        pieces: Pieces = [partial(encode, f, n == len(frames)) for n, f in enumerate(frames, 1)]
        return MediaItem(text, text.count(self.markers["video"]), pieces)


def _not_too_thin(image: torch.Tensor) -> torch.Tensor:
    short, long = sorted((1, 2), key=lambda axis: image.shape[axis])
    stretch = -(-image.shape[long] // (_MAX_ASPECT * image.shape[short]))
    return image.repeat_interleave(stretch, short) if stretch > 1 else image
