"""SmolVLM: Idefics3, with video as a tile for each frame."""

from typing import Any, ClassVar

import torch
from transformers import SmolVLMModel
from transformers.video_utils import VideoMetadata

from .family import MediaItem
from .idefics3 import Idefics3
from .modules import IN_EIGHT_BITS, channels_first

_EACH_FRAME = IN_EIGHT_BITS | {"do_sample_frames": False, "do_pad": False, "return_metadata": True}


class SmolVLM(Idefics3):
    model_class: ClassVar[Any] = SmolVLMModel

    def load_model(self) -> None:
        super().load_model()
        self.markers["video"], self.placeholder_ids["video"] = "<video>", self.config.image_token_id

    def prepare_item(self, kind: str, content: Any, options: dict[str, Any]) -> MediaItem:
        if kind == "image":
            return super().prepare_item(kind, content, options)
        # At one frame a second, a frame's index is its time.
        metadata = VideoMetadata(
            len(content.frames), fps=1, duration=content.duration, frames_indices=content.timestamps
        )
        processor = self.processor.video_processor
        # One by one, as it first enlarges each frame to 2,048 pixels.
        frames = [
            processor([channels_first(frame[None])], video_metadata=[metadata], **_EACH_FRAME)
            for frame in content.frames
        ]
        inputs = frames[0]
        inputs["pixel_values"] = [torch.cat([frame["pixel_values"][0] for frame in frames])]
        return self.tiled(processor, inputs, self.processor.replace_video_token(inputs, 0))
