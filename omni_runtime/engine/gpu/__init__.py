"""The GPU's fast paths. Each checks itself against the plain one at start-up."""
