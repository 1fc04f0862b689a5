"""What runs a stage: its process, its threads, and its loop of messages and steps."""
