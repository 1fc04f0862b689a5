"""A Piper voice, cut into a talker that makes latent frames and a vocoder that streams audio."""

import os

# ONNX Runtime uploads usage events to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from .talker import PiperTalker
from .vocoder import PiperVocoder

__all__ = ["PiperTalker", "PiperVocoder"]
