"""Whisper, as the ears of a model that has none."""
