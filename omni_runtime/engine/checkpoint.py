"""A safetensors checkpoint, from the hub or a folder."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..errors import ConfigError
from ..hub import model_folder, read_json
from .weights import RandomWeights, Weights, check_shape

_INDEX, _ONLY_SHARD = "model.safetensors.index.json", "model.safetensors"
_FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def open_weights(model: str, load_format: str, prefixes: tuple[str, ...] = ("",)) -> Weights:
    return RandomWeights() if load_format == "dummy" else Checkpoint(model, prefixes)


class Checkpoint(Weights):
    """Only the shards that hold a tensor under one of `prefixes` are downloaded and opened."""

    def __init__(self, model: str, prefixes: tuple[str, ...] = ("",)) -> None:
        self._folder, shards = model_folder(model, [_INDEX, _ONLY_SHARD]), [_ONLY_SHARD]
        if (self._folder / _INDEX).exists():
            places = read_json(self._folder / _INDEX).get("weight_map", {})
            shards = sorted({shard for name, shard in places.items() if name.startswith(prefixes)})
            self._folder = model_folder(model, [_INDEX, *shards])
        self._files: dict[str, Path] = {}
        sizes: Counter[torch.dtype] = Counter()
        for path in (self._folder / shard for shard in shards):
            try:
                with safe_open(path, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118 (not a dict)
                        self._files[name] = path
                        header = shard.get_slice(name)
                        if dtype := _FLOAT_DTYPES.get(header.get_dtype()):
                            sizes[dtype] += math.prod(header.get_shape())
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read the weights in {path}: {error}") from error
        self.stored_dtype = max(_FLOAT_DTYPES.values(), key=sizes.__getitem__)

    def _read(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if name not in self._files:
            raise ConfigError(f"the checkpoint in {self._folder} has no tensor '{name}'")
        # Opened for each tensor and copied out, so that the file's pages do not stay mapped.
        with safe_open(self._files[name], "pt") as shard:
            tensor = shard.get_tensor(name)
            check_shape(name, self._files[name], tensor.shape, shape)
            return tensor.to(device, dtype, copy=True)
