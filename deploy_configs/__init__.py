"""The bundled deploy files."""

DEFAULT = "vlm_voice.yaml"
