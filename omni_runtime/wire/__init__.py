"""What crosses between processes: messages, and how they are packed and gathered."""
