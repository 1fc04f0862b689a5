"""The flow that makes a mel from speech codes, and the vocoder that makes it samples."""
