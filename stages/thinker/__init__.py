"""The stage that reads a prompt and writes text, for any family of models."""

from .stage import Thinker

__all__ = ["Thinker"]
