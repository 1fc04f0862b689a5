"""Reads media files through FFmpeg and Pillow."""
