"""Text to be spoken: where it is cut, and how written forms are read."""
