"""Small media to try things with. The clips were spoken by the default pipeline's own voice."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

__all__ = ["sample_audio", "sample_image", "sample_video"]

_CLIPS = ("weather.flac", "train.flac")


def sample_image() -> Image.Image:
    """A house with a red roof and a tree, under the sun."""
    image = Image.new("RGB", (512, 384), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 290, 512, 384), "forestgreen")
    draw.ellipse((20, 20, 100, 100), "gold")
    draw.rectangle((130, 180, 310, 320), "white")
    draw.polygon([(110, 180), (220, 85), (330, 180)], "red")
    draw.rectangle((200, 245, 240, 320), "saddlebrown")
    for left in (148, 258):
        draw.rectangle((left, 205, left + 34, 239), "steelblue", "black")
    draw.rectangle((410, 220, 434, 320), "saddlebrown")
    draw.ellipse((365, 125, 479, 240), "darkgreen")
    return image


def sample_video(num_frames: int = 4) -> np.ndarray:
    """`[frames, height, width, 3]`: a red ball rolls over grass from left to right."""
    frames = []
    for left in np.linspace(10, 230, num_frames):
        frame = Image.new("RGB", (320, 240), "skyblue")
        draw = ImageDraw.Draw(frame)
        draw.rectangle((0, 180, 320, 240), "forestgreen")
        draw.ellipse((left, 110, left + 80, 190), "red")
        frames.append(np.asarray(frame))
    return np.stack(frames)


def sample_audio(index: int = 0) -> Path:
    """The file of clip 0 or 1.

    0 says "The weather will be sunny and warm tomorrow."
    1 says "The train to London leaves at nine in the morning."
    """
    return Path(__file__).with_name(_CLIPS[index])
