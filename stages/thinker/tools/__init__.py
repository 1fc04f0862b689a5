"""Calls and reasoning: how they are set in a prompt, kept in form, and read out of a reply."""
