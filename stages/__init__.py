"""All that is specific to a model. Installed as `omni_stages`."""
