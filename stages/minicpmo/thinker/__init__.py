"""MiniCPM-o's thinker: Qwen3 behind a vision tower and an audio encoder."""

from .stage import MiniCPMOThinker

__all__ = ["MiniCPMOThinker"]
