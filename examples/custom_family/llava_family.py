"""LLaVA 1.5, which the package does not know: CLIP in front of a Llama. llava.yaml plugs it in."""

from typing import Any

import torch
from transformers import LlavaModel

from omni_stages.families import (
    IN_EIGHT_BITS,
    MediaItem,
    TransformersFamily,
    channels_first,
    decoder_config,
)


class Llava(TransformersFamily):
    # From the checkpoint's names for its tensors to those in transformers' model.
    renames = (
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^language_model\.model\.", "model.language_model."),
        (r"^vision_tower\.(vision_model\.)?", "model.vision_tower."),
        (r"^multi_modal_projector\.", "model.multi_modal_projector."),
    )

    def load_model(self) -> None:
        config = self.config
        self.use_markers(image=config.image_token_id)
        self.load_decoder(decoder_config(config.text_config), config.tie_word_embeddings)
        self.encoder = self.load_encoder(LlavaModel, config)

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        """Only resize here: the thinker calls `encode` once the prompt is known to fit."""
        processor = self.processor.image_processor
        inputs = processor([channels_first(content)], **IN_EIGHT_BITS)
        text = self.processor.replace_image_token(inputs, 0)

        def encode() -> torch.Tensor:
            pixels = self.for_encoder(processor, inputs["pixel_values"][0])
            return self.encoder.get_image_features(pixels[None]).pooler_output[0]

        return MediaItem(text, text.count(self.markers["image"]), [encode])
