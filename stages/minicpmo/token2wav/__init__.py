"""MiniCPM-o's Token2Wav: speech codes in, 24 kHz audio out, in the voice of a clip."""

from .stage import MiniCPMOToken2Wav

__all__ = ["MiniCPMOToken2Wav"]
