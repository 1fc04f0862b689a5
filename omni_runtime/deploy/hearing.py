"""The hearing stage's keys. It is addressed by name, and top-level engine keys do not reach it."""

from ..errors import ConfigError
from .layers import Layer
from .schema import HEARING, HEARING_ID, StageConfig

_FIXED_KEYS = ("stage_id", "name", "input", "final_output_type", "process")
_READ_BY_STAGE_0 = ("media_io_kwargs", "limit_mm_per_prompt")
_AS_IN_STAGE_0 = ("env", "labels", "max_threads")


def hearing_layers(layers: list[Layer], first: StageConfig) -> list[Layer]:
    """Layers that hold this one stage. There are none if nothing asks for it."""
    class_path, passed_on = first.stage_class.hearing_class, first.stage_class.hearing_keys
    declaring = [layer for layer in layers if layer.hearing is not None]
    if not declaring and (class_path is None or first.stage_class.always_hears):
        return []
    usual = {key: getattr(first, key) for key in _AS_IN_STAGE_0}
    usual |= {"name": HEARING, "final_output_type": "text", "class": class_path}
    own = [Layer((declaring or layers)[0].file, {}, {HEARING_ID: usual})]
    for layer in layers:
        for key in layer.hearing or ():
            if key in (*_FIXED_KEYS, *_READ_BY_STAGE_0):
                raise ConfigError(f"{layer.where(HEARING_ID, key)}: it takes no '{key}'")
        given = layer.top | layer.stages.get(0, {})
        top = {key: given[key] for key in passed_on if key in given}
        own.append(Layer(layer.file, top, {HEARING_ID: layer.hearing or {}}, layer.platform))
    return own
