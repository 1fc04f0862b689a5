"""Finding a checkpoint and reading its tensors one at a time."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError, safe_open

from ..errors import ConfigError
from ..hub import model_folder

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Checkpoint:
    """A safetensors checkpoint, from the hub or a folder."""

    def __init__(self, model: str) -> None:
        self.folder = model_folder(model, _FILES)
        self._files: dict[str, Path] = {}
        self._sizes = dict.fromkeys(_FLOAT_DTYPES.values(), 0)
        for path in self._shards():
            try:
                with safe_open(path, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118 (not a dict)
                        self._files[name] = path
                        header = shard.get_slice(name)
                        if dtype := _FLOAT_DTYPES.get(header.get_dtype()):
                            self._sizes[dtype] += math.prod(header.get_shape())
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read the weights in {path}: {error}") from error

    def _shards(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if not index.exists():
            return [self.folder / "model.safetensors"]
        names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
        return [self.folder / name for name in sorted(set(names))]

    def choose_dtype(self, setting: str, device: torch.device) -> torch.dtype:
        """Resolve "auto": float32 on a CPU where the weights fit, else the checkpoint's own."""
        if setting != "auto":
            return getattr(torch, setting)
        float32_bytes = 4 * sum(self._sizes.values())
        if device.type == "cpu" and float32_bytes < 0.8 * psutil.virtual_memory().available:
            return torch.float32
        return max(self._sizes, key=self._sizes.__getitem__)

    def read(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if name not in self._files:
            raise ConfigError(f"the checkpoint in {self.folder} has no tensor '{name}'")
        # Opened for each tensor and copied out, so that the file's pages do not stay mapped.
        with safe_open(self._files[name], "pt") as shard:
            tensor = shard.get_tensor(name)
            if tuple(tensor.shape) != tuple(shape):
                raise ConfigError(
                    f"tensor '{name}' in {self._files[name]} has shape {list(tensor.shape)}, "
                    f"but the config implies {list(shape)}"
                )
            return tensor.to(device, dtype, copy=True)

    def fill(
        self, module: torch.nn.Module, prefix: str, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Load the tensors under `prefix` into a module that was built on the meta device."""
        state = {
            name: self.read(prefix + name, tensor.shape, dtype, device)
            for name, tensor in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        module.eval().requires_grad_(False)
