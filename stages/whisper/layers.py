"""What the layers of Whisper's encoder and decoder have in common."""

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt

from omni_runtime.engine.model.linear import Projection
from omni_runtime.engine.model.reader import LayerReader


class Sizes(BaseModel):
    """From config.json."""

    d_model: PositiveInt
    vocab_size: PositiveInt
    num_mel_bins: PositiveInt
    encoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_layers: PositiveInt
    decoder_attention_heads: PositiveInt
    decoder_ffn_dim: PositiveInt
    max_source_positions: PositiveInt = 1500
    max_target_positions: PositiveInt = 448

    @property
    def num_parameters(self) -> int:
        """Roughly."""
        squares = 12 * self.encoder_layers + 16 * self.decoder_layers
        return self.d_model * (squares * self.d_model + self.vocab_size)


class Norm:
    def __init__(self, reader: LayerReader, name: str, width: int) -> None:
        self.weight = reader.tensor(f"{name}.weight", width)
        self.bias = reader.tensor(f"{name}.bias", width)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.layer_norm(rows, self.weight.shape, self.weight, self.bias)


def attention_inputs(reader: LayerReader, prefix: str, parts: str, width: int) -> Projection:
    """Those of "q", "k" and "v" that `parts` names, side by side. Keys have no bias."""
    weight = torch.cat([reader.tensor(f"{prefix}{p}_proj.weight", width, width) for p in parts])
    biases = [
        weight.new_zeros(width) if p == "k" else reader.tensor(f"{prefix}{p}_proj.bias", width)
        for p in parts
    ]
    return reader.projection(weight, torch.cat(biases))


class Layer:
    """Its self-attention and its feed-forward network, without the attending itself."""

    def __init__(self, reader: LayerReader, prefix: str, width: int, inner: int) -> None:
        self.attention_norm = Norm(reader, f"{prefix}self_attn_layer_norm", width)
        self.qkv = attention_inputs(reader, f"{prefix}self_attn.", "qkv", width)
        self.output = reader.fused(f"{prefix}self_attn.", {"out_proj": width}, width, True)
        self.mlp_norm = Norm(reader, f"{prefix}final_layer_norm", width)
        self.up = reader.fused(prefix, {"fc1": inner}, width, True)
        self.down = reader.fused(prefix, {"fc2": width}, inner, True)

    def feed_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down(F.gelu(self.up(self.mlp_norm(hidden))))
