"""A live call: who speaks when, what has been said, and the replies."""
