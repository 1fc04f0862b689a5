"""transformers' modules and processors, as the families use them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from omni_runtime.engine.loading.weights import Weights

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

IN_EIGHT_BITS = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
"""Keeps a processor from its last step, which `normalised` then takes for one piece at a time."""


def load_module(
    module_class: Callable[[Any], Any],
    config: Any,
    weights: Weights,
    prefix: str,
    dtype: torch.dtype,
    device: torch.device,
    without: str | None = None,
) -> Any:
    """Build it with no memory, drop its part named `without`, and give it its tensors."""
    config._attn_implementation = "sdpa"
    with torch.device("meta"):
        module = module_class(config)
    if without:
        delattr(module, without)
    _compute_buffers(module, module, device)
    weights.fill(module, prefix, dtype, device)
    return module


def _compute_buffers(module: Any, owner: Any, device: torch.device) -> None:
    """Tables that are in no checkpoint come from the model's initialiser, as in transformers."""
    owner = module if hasattr(module, "_init_weights") else owner
    names = [
        name for name in module._non_persistent_buffers_set if module._buffers[name] is not None
    ]
    for name in names:
        module._buffers[name] = torch.empty_like(module._buffers[name], device=device)
    if names:
        owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner, device)


def channels_first(pixels: np.ndarray) -> torch.Tensor:
    """A view: the pixels are only read, and torch resizes this layout fastest."""
    return torch.from_numpy(np.ascontiguousarray(pixels)).movedim(-1, -3)


def normalised(processor: Any, pixels: torch.Tensor) -> torch.Tensor:
    return processor.rescale_and_normalize(
        pixels,
        processor.do_rescale,
        processor.rescale_factor,
        processor.do_normalize,
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )
