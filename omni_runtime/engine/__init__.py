"""The autoregressive engine that serves every thinker and token talker."""
