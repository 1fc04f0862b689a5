"""The families of thinkers whose configs, processors and encoders come from transformers."""
