"""Which model each stage runs. A `revision` follows its own model, and reaches no other."""

from typing import Any

from .layers import Layer


def revision_of(stage_id: int, layers: list[Layer]) -> Any:
    """The strongest one that was set for the model that the stage ends up with."""
    model, revision = model_of(stage_id, layers), None
    for count, layer in enumerate(layers, 1):
        so_far = layers[:count]
        # One that is set before any model is named waits for the first.
        if "revision" in layer.top and (_main_model(so_far) or _main_model(layers)) == model:
            revision = layer.top["revision"]
        own = layer.stages.get(stage_id, {})
        if "revision" in own and model_of(stage_id, so_far) in (None, model):
            revision = own["revision"]
    return revision


def _top_model(layers: list[Layer]) -> Any:
    return next((layer.top["model"] for layer in reversed(layers) if "model" in layer.top), None)


def model_of(stage_id: int, layers: list[Layer]) -> Any:
    for layer in reversed(layers):
        if "model" in (own := layer.stages.get(stage_id, {})):
            return own["model"]
        if stage_id == 0 and layer.file is None and "model" in layer.top:
            break  # The caller's `model` beats a file's for stage 0.
    return _top_model(layers)


def _main_model(layers: list[Layer]) -> Any:
    """The top-level model, or stage 0's if no stage runs that one."""
    top, stage_ids = _top_model(layers), {i for layer in layers for i in layer.stages}
    is_run = top is not None and any(model_of(i, layers) == top for i in stage_ids)
    return top if is_run else model_of(0, layers)
