"""OpenAI's routes: what each reads from a request, and how it answers."""
