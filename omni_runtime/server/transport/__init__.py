"""The bytes of requests and replies, and the memory that they take."""
