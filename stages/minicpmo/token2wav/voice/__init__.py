"""From a clip to what makes the flow speak in its voice."""
