"""The vision tower and its resampler: one view in, 64 rows for the thinker out."""

import numpy as np
import torch
from torch import nn
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from ..config import ImageConfig, VisionConfig
from ..parts import sinusoid_angles

_RESAMPLER_HEAD_SIZE = 128


def normalised(view: np.ndarray, config: ImageConfig, device: torch.device) -> torch.Tensor:
    """`[3, height, width]` float32."""
    pixels = torch.tensor(view, device=device) / 255
    mean, deviation = pixels.new_tensor(config.norm_mean), pixels.new_tensor(config.norm_std)
    return ((pixels - mean) / deviation).permute(2, 0, 1)


def position_buckets(patches: int, grid: int) -> torch.Tensor:
    """Nominally `grid * i // patches`. The model was trained with this float32 rounding of it."""
    fractions = torch.arange(0, 1, float(np.float32(1 / patches)))[:patches]
    return torch.searchsorted(torch.arange(1, grid) / grid, fractions, right=True)


class VisionTower(nn.Module):
    """SigLIP's layers, over any number of patches."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self._grid = config.image_size // patch
        self.embeddings = nn.ModuleDict()
        self.embeddings["patch_embedding"] = nn.Conv2d(3, width, patch, stride=patch)
        self.embeddings["position_embedding"] = nn.Embedding(self._grid**2, width)
        siglip = SiglipVisionConfig(**config.model_dump(), attn_implementation="sdpa")
        self._layers = [SiglipEncoderLayer(siglip) for _ in range(config.num_hidden_layers)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(self._layers)})
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """`[3, height, width]` to `[patch rows, patch columns, width]`."""
        patches = self.embeddings["patch_embedding"](pixels).permute(1, 2, 0)
        rows, columns = (position_buckets(count, self._grid) for count in patches.shape[:2])
        positions = (rows[:, None] * self._grid + columns).to(pixels.device)
        hidden = (patches + self.embeddings["position_embedding"](positions)).flatten(0, 1)[None]
        for layer in self._layers:
            hidden = layer(hidden, None)
        return self.post_layernorm(hidden).view(patches.shape)


class Resampler(nn.Module):
    """Learned queries that attend to a view's patches."""

    def __init__(self, num_queries: int, vision_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(num_queries, width))
        self.proj = nn.Parameter(torch.empty(width, width))
        self.kv_proj = nn.Linear(vision_width, width, bias=False)
        self.attn = nn.MultiheadAttention(width, width // _RESAMPLER_HEAD_SIZE)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, 1e-6) for _ in range(3))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        rows, columns = (self._sinusoids(count).to(values.dtype) for count in patches.shape[:2])
        positions = torch.cat(torch.broadcast_tensors(columns[None], rows[:, None]), -1)
        keys, values = (values + positions).flatten(0, 1), values.flatten(0, 1)
        attended, _ = self.attn(self.ln_q(self.query), keys, values, need_weights=False)
        return self.ln_post(attended) @ self.proj

    def _sinusoids(self, count: int) -> torch.Tensor:
        angles = sinusoid_angles(torch.arange(count, device=self.proj.device), len(self.proj) // 4)
        return torch.cat([angles.sin(), angles.cos()], 1)
