"""SmolVLM: a SigLIP encoder over square tiles, in front of a Llama."""

import re
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer
from transformers.video_utils import VideoMetadata

from omni_runtime.engine.decoder import Decoder, DecoderConfig
from omni_runtime.engine.weights import Weights
from omni_runtime.media import Video
from omni_runtime.stage import InputError, Prompt

from .family import Family, MediaItem, ModelInput, stored_eos_token_ids

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

_IN_EIGHT_BITS = {"do_rescale": False, "do_normalize": False, "do_pad": False}


class SmolVLM(Family):
    markers: ClassVar = {"image": "<image>", "video": "<video>"}
    chat_markers = ("<|im_start|>", "<end_of_utterance>")
    processor_keys = ("do_image_splitting", "size")
    item_keys: ClassVar = {"image": processor_keys}

    def __init__(self, folder: Path, weights: Weights, dtype: str, device: torch.device) -> None:
        config = AutoConfig.from_pretrained(folder)
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        # Its own version would copy to planar channels, which torch resizes three times slower.
        self._processor.image_processor.process_image = lambda image, **_: image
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

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        if kind == "video":
            processor, inputs = self._processor.video_processor, self._video_inputs(content)
            text = self._processor.replace_video_token(inputs, 0)
        else:
            processor, inputs = (
                self._processor.image_processor,
                self._image_inputs(content, options),
            )
            text = self._processor.replace_image_token(inputs, 0)
        tiles = [partial(self._encode, processor, tile) for tile in inputs["pixel_values"][0]]
        return MediaItem(text, text.count(self.markers["image"]), tiles)

    def _image_inputs(self, pixels: np.ndarray, options: dict[str, Any]) -> Any:
        try:
            return self._processor.image_processor(
                [[_channels_first(pixels)]],
                input_data_format="channels_first",
                return_row_col_info=True,
                **_IN_EIGHT_BITS | options,
            )
        except Exception as error:  # Its checks raise several unrelated types.
            raise InputError(f"cannot prepare it with {options}: {error}") from error

    def _video_inputs(self, video: Video) -> Any:
        # At one frame a second, a frame's index is its time.
        metadata = VideoMetadata(
            len(video.frames), fps=1, duration=video.duration, frames_indices=video.timestamps
        )
        return self._processor.video_processor(
            [_channels_first(video.frames)],
            video_metadata=[metadata],
            input_data_format="channels_first",
            do_sample_frames=False,
            return_metadata=True,
            **_IN_EIGHT_BITS,
        )

    def _encode(self, processor: Any, tile: torch.Tensor) -> torch.Tensor:
        pixels = normalised(processor, tile.to(self.decoder.device)).to(self.decoder.dtype)
        return self._connector(self._vision(pixels[None]).last_hidden_state)[0]

    def assemble(self, prompt: Prompt, items: dict[str, list[MediaItem]]) -> ModelInput:
        if prompt.text is not None:
            token_ids, in_order = self._expand_text(prompt.text, items)
        else:
            token_ids = self._expand_ids(prompt.token_ids or [], items["image"], items["video"])
            in_order = items["image"] + items["video"]
        slots = (index for index, token in enumerate(token_ids) if token == self._image_token_id)
        return ModelInput(token_ids, [(item, [*islice(slots, item.num_rows)]) for item in in_order])

    def _expand_text(
        self, text: str, items: dict[str, list[MediaItem]]
    ) -> tuple[list[int], list[MediaItem]]:
        unused = {self.markers[kind]: iter(of_kind) for kind, of_kind in items.items()}
        in_order: list[MediaItem] = []

        def expand(marker: re.Match[str]) -> str:
            in_order.append(next(unused[marker[0]]))
            return in_order[-1].text

        return self.tokenise(re.sub("|".join(unused), expand, text), True), in_order

    def _expand_ids(
        self, token_ids: list[int], images: list[MediaItem], videos: list[MediaItem]
    ) -> list[int]:
        """The ids hold one image token per image, or are the processor's, expanded already."""
        if images and videos:
            raise InputError("prompt_token_ids cannot tell images from videos; pass 'prompt' text")
        found = token_ids.count(self._image_token_id)
        expanded = sum(item.num_rows for item in images + videos)
        if found == expanded:
            return token_ids
        if videos or found != len(images):
            raise InputError(
                f"prompt_token_ids has {found} image token(s), but {len(images)} image(s) and "
                f"{len(videos)} video(s) were given, which fill {expanded}"
            )
        runs = (self.tokenise(image.text) for image in images)
        pieces = [next(runs) if token == self._image_token_id else [token] for token in token_ids]
        return [token for piece in pieces for token in piece]


def normalised(processor: Any, tile: torch.Tensor) -> torch.Tensor:
    """The last step of transformers' processor, which `_IN_EIGHT_BITS` leaves out."""
    return processor.rescale_and_normalize(
        tile,
        processor.do_rescale,
        processor.rescale_factor,
        processor.do_normalize,
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    """A view: the pixels are only read, and torch resizes this layout fastest."""
    return torch.from_numpy(np.ascontiguousarray(pixels)).movedim(-1, -3)
