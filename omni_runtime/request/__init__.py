"""What a caller gives and gets: prompts, sampling values and outputs."""
