"""A Piper voice, cut into a talker that makes latent frames and a vocoder that streams audio."""

from .talker import PiperTalker
from .vocoder import PiperVocoder

__all__ = ["PiperTalker", "PiperVocoder"]
