"""What the thinker needs to know of each family of models, and what a family is written with.

Checking a deploy file imports these modules, so they import transformers only as a model loads.
"""

from .family import Family, Look, MediaItem, ModelInput
from .modules import IN_EIGHT_BITS, channels_first
from .text import TextModel
from .text_config import decoder_config
from .transformers_family import TransformersFamily

__all__ = [
    "IN_EIGHT_BITS",
    "Family",
    "Look",
    "MediaItem",
    "ModelInput",
    "TextModel",
    "TransformersFamily",
    "channels_first",
    "decoder_config",
]
