"""What runs the stages, and carries chunks between them."""
