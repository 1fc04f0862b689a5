"""Pictures, videos and requests for the tiny families."""

import numpy as np
from helpers import media
from media_files import picture
from PIL import Image

from omni_runtime import SamplingParams
from omni_runtime.media.settings import MediaReading
from omni_runtime.request.prompt_media import decode_media
from omni_runtime.request.prompts import parse_prompt
from omni_runtime.stage import Request

REPLY_TOKENS = 12


def image(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    blend = Image.blend(Image.fromarray(picture(4, 4)), Image.fromarray(noise), 0.8)
    return media("image", blend.resize((width, height)))


def video(frames, width, height):
    return media("video", np.stack([image(width, height, seed)["image"] for seed in range(frames)]))


def request(prompt, name="r", **sampling):
    decoded = decode_media(parse_prompt(prompt).prompt, MediaReading())
    return Request(
        name, SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, **sampling), decoded
    )
