"""The bundled deploy files."""

from typing import Any

DEFAULT = "vlm_voice.yaml"


def refusal(config: dict[str, Any]) -> str | None:
    """What to tell someone whose config.json is of a layout that has a supported twin."""
    if "llava_qwen" in str(config.get("model_type")) or "LlavaQwen" in str(
        config.get("architectures")
    ):
        return (
            "this checkpoint is in LLaVA-OneVision's original layout. Use the one converted for "
            "transformers, such as llava-hf/llava-onevision-qwen2-7b-ov-hf for "
            "lmms-lab/llava-onevision-qwen2-7b-ov"
        )
    return None
