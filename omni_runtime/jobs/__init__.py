"""Batch jobs: requests from a file or a folder, and results that a rerun picks up."""
