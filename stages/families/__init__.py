"""What the thinker needs to know of each family of models."""
