"""Qwen2.5-Omni. Each stage has its own module, so that a process imports only what it runs."""
