"""SmolVLM: a SigLIP encoder over square tiles, in front of a Llama."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.video_utils import VideoMetadata

from omni_runtime.engine.decoder import Decoder, DecoderConfig
from omni_runtime.engine.weights import Weights
from omni_runtime.media import Video
from omni_runtime.stage import InputError, Prompt

from .family import Family, ModelInput, stored_eos_token_ids

_Item = tuple[str, Any]
"""The text that replaces an item's marker, and the processor's output for the item."""


class SmolVLM(Family):
    markers: ClassVar = {"image": "<image>", "video": "<video>"}
    chat_markers = ("<|im_start|>", "<end_of_utterance>")
    processor_keys = ("do_image_splitting", "size")

    def __init__(self, folder: Path, weights: Weights, dtype: str, device: torch.device) -> None:
        config = AutoConfig.from_pretrained(folder)
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer = self._processor.tokenizer.backend_tokenizer
        self._image_token_id = config.image_token_id
        self.eos_token_ids = stored_eos_token_ids(folder)
        text_config = DecoderConfig.from_transformers(config.text_config)
        self.decoder = Decoder(
            text_config,
            weights,
            weights.choose_dtype(dtype, device, text_config.num_parameters),
            device,
            prefix="model.text_model.",
            head=None if config.tie_word_embeddings else "lm_head.weight",
        )
        config.vision_config._attn_implementation = "sdpa"
        with torch.device("meta"):
            self._vision = SmolVLMVisionTransformer(config.vision_config)
            self._connector = SmolVLMConnector(config)
        weights.fill(self._vision, "model.vision_model.", self.decoder.dtype, device)
        weights.fill(self._connector, "model.connector.", self.decoder.dtype, device)

    def render(self, messages: list[dict[str, Any]], options: dict[str, Any], spoken: bool) -> str:
        return self._processor.apply_chat_template(messages, add_generation_prompt=True)

    def process(self, prompt: Prompt) -> ModelInput:
        images = [self._image(i, prompt.processor_kwargs) for i in prompt.media.get("image", ())]
        videos = [self._video(video) for video in prompt.media.get("video", ())]
        if prompt.text is not None:
            token_ids, items = self._expand_text(prompt.text, images, videos)
        else:
            token_ids, items = self._expand_ids(prompt.token_ids or [], images, videos)
        return ModelInput(token_ids, lambda: self._encode(token_ids, items))

    def _image(self, pixels: Any, options: dict[str, Any]) -> _Item:
        try:
            inputs = self._processor.image_processor(
                [[Image.fromarray(pixels)]],
                return_row_col_info=True,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # Its checks raise several unrelated types.
            raise InputError(f"cannot prepare an image with {options}: {error}") from error
        return self._processor.replace_image_token(inputs, 0), inputs

    def _video(self, video: Video) -> _Item:
        # At one frame a second, a frame's index is its time.
        metadata = VideoMetadata(
            len(video.frames), fps=1, duration=video.duration, frames_indices=video.timestamps
        )
        inputs = self._processor.video_processor(
            [torch.tensor(video.frames).permute(0, 3, 1, 2)],
            video_metadata=[metadata],
            input_data_format="channels_first",
            do_sample_frames=False,
            return_metadata=True,
            return_tensors="pt",
        )
        return self._processor.replace_video_token(inputs, 0), inputs

    def _expand_text(
        self, text: str, images: list[_Item], videos: list[_Item]
    ) -> tuple[list[int], list[_Item]]:
        unused = {self.markers["image"]: iter(images), self.markers["video"]: iter(videos)}
        items: list[_Item] = []

        def expand(marker: re.Match[str]) -> str:
            items.append(next(unused[marker[0]]))
            return items[-1][0]

        return self.tokenizer.encode(re.sub("|".join(unused), expand, text)).ids, items

    def _expand_ids(
        self, token_ids: list[int], images: list[_Item], videos: list[_Item]
    ) -> tuple[list[int], list[_Item]]:
        """The ids hold one image token per image, or are the processor's, expanded already."""
        if images and videos:
            raise InputError("prompt_token_ids cannot tell images from videos; pass 'prompt' text")
        items, found = images + videos, token_ids.count(self._image_token_id)
        expanded = sum(text.count(self.markers["image"]) for text, _ in items)
        if found == expanded:
            return token_ids, items
        if videos or found != len(images):
            raise InputError(
                f"prompt_token_ids has {found} image token(s), but {len(images)} image(s) and "
                f"{len(videos)} video(s) were given, which fill {expanded}"
            )
        runs = (self.tokenizer.encode(text, add_special_tokens=False).ids for text, _ in images)
        pieces = [next(runs) if token == self._image_token_id else [token] for token in token_ids]
        return [token for piece in pieces for token in piece], items

    @torch.inference_mode()
    def _encode(
        self, token_ids: list[int], items: list[_Item]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        slots = [index for index, token in enumerate(token_ids) if token == self._image_token_id]
        device, patch, filled = self.decoder.device, self._vision.patch_size, 0
        for _, inputs in items:
            tiles, masks = inputs["pixel_values"][0], inputs["pixel_attention_mask"][0]
            for tile, mask in zip(tiles, masks, strict=True):
                patches = torch.max_pool2d(mask.reshape(1, *tile.shape[1:]).float(), patch) > 0
                features = self._vision(
                    tile[None].to(device, self.decoder.dtype), patches.to(device)
                )
                rows = self._connector(features.last_hidden_state)[0]
                yield slots[filled], rows
                filled += len(rows)
