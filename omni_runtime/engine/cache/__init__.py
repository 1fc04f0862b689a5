"""The KV cache: its size, its pages, and the keys by which pages are shared."""
