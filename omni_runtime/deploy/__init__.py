"""The deploy YAML: reading it, checking it, and placing its stages."""
