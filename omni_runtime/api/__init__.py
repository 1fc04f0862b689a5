"""`Omni` and `AsyncOmni`."""
