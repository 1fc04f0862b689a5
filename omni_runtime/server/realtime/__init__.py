"""OpenAI's Realtime API: a live call over a WebSocket."""
