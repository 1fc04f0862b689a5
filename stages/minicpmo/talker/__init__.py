"""MiniCPM-o's talker: spoken tokens and their hidden states in, speech codes out."""

from .stage import MiniCPMOTalker

__all__ = ["MiniCPMOTalker"]
