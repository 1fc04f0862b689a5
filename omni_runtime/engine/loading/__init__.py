"""Checkpoints, and the weights that are read from them."""
