"""Stand-ins for the helpers that vLLM-Omni's example scripts import from vLLM."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from . import media, samples

__all__ = [
    "AudioAsset",
    "ImageAsset",
    "VideoAsset",
    "convert_image_mode",
    "load_audio",
    "video_to_ndarrays",
]

_ALL_FRAMES = 2**31


def load_audio(path: Any, *, sr: float | None = 22050) -> tuple[np.ndarray, int]:
    """Mono float32 samples and their rate. With `sr=None` they keep the file's."""
    clip = media.load_audio(path)
    rate = clip.sample_rate if sr is None else round(sr)
    return clip.resampled(rate), rate


def video_to_ndarrays(path: Any, num_frames: int = -1) -> np.ndarray:
    """`[frames, height, width, 3]`, evenly spaced; -1 takes them all."""
    return media.load_video(path, num_frames if num_frames > 0 else _ALL_FRAMES).frames


def convert_image_mode(image: Image.Image, to_mode: str) -> Image.Image:
    """Where transparency is dropped, the image is laid on white."""
    if to_mode == "RGB" and image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == to_mode else image.convert(to_mode)


@dataclass(frozen=True)
class AudioAsset:
    """One of the project's two sample clips, whatever the name: "winning_call" is the second."""

    name: str

    @property
    def audio_and_sample_rate(self) -> tuple[np.ndarray, int]:
        return load_audio(samples.sample_audio(int(self.name == "winning_call")), sr=None)


@dataclass(frozen=True)
class ImageAsset:
    """The project's sample drawing, whatever the name."""

    name: str

    @property
    def pil_image(self) -> Image.Image:
        return samples.sample_image()


@dataclass(frozen=True)
class VideoAsset:
    """The project's sample video, whatever the name."""

    name: str
    num_frames: int = -1

    @property
    def np_ndarrays(self) -> np.ndarray:
        if self.num_frames > 0:
            return samples.sample_video(self.num_frames)
        return samples.sample_video()
