"""One decoder for the Llama and Qwen family, over packed tokens and a paged cache."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import ConfigError
from .attention import PagedAttention
from .linear import Linear
from .weights import Weights

_FAMILIES = ("llama", "qwen2", "qwen3")
# The others change their frequencies with the batch's length, so batch mates would matter.
_STATIC_ROPE_TYPES = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope_frequencies: torch.Tensor
    rope_scale: float = 1.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def num_parameters(self) -> int:
        """Roughly: biases and norms are left out, and the head is counted even if it is tied."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        layer = attention + 3 * self.intermediate_size
        return self.hidden_size * (self.num_layers * layer + 2 * self.vocab_size)

    @classmethod
    def from_transformers(cls, config: Any) -> "DecoderConfig":
        """Read a transformers text config. A feature that the decoder lacks is an error."""
        values = config.to_dict()
        family = config.model_type
        if family not in _FAMILIES:
            raise ConfigError(f"text model '{family}' is not one of {', '.join(_FAMILIES)}")
        if config.hidden_act != "silu":
            raise ConfigError(f"hidden_act '{config.hidden_act}' is not supported, only 'silu'")
        if set(values.get("layer_types") or ()) - {"full_attention"}:
            raise ConfigError("sliding-window attention is not supported")
        if values.get("quantization_config"):
            raise ConfigError("quantised checkpoints are not supported")
        head_dim = values.get("head_dim") or config.hidden_size // config.num_attention_heads
        frequencies, scale = _rope(config, head_dim)
        attention_bias = bool(values.get("attention_bias"))
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            rope_frequencies=frequencies,
            rope_scale=scale,
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=bool(values.get("mlp_bias")),
            qk_norm=family == "qwen3",
        )


def default_rope_frequencies(base: float, head_dim: int) -> torch.Tensor:
    return 1.0 / base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope_type = config.rope_parameters["rope_type"]
    if rope_type == "default":
        return default_rope_frequencies(config.rope_parameters["rope_theta"], head_dim), 1.0
    if rope_type not in _STATIC_ROPE_TYPES:
        raise ConfigError(f"rope_type '{rope_type}' is not supported")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[rope_type](config)


@dataclass(frozen=True)
class _Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    qk_norm: torch.Tensor | None
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    """Embeddings in, hidden states out. Query, key and value share one matmul, as do gate and up.

    `prefix` leads the checkpoint's names for the text model. `head` is the output projection's
    weight or its name; None ties it to the embeddings, which `embeddings` may name.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        prefix: str = "model.",
        head: torch.Tensor | str | None = "lm_head.weight",
        embeddings: str | None = None,
    ) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        self.weights = weights
        table_shape = (config.vocab_size, config.hidden_size)
        self._embeddings = self._read(embeddings or f"{prefix}embed_tokens.weight", *table_shape)
        if isinstance(head, str):
            head = self._read(head, *table_shape)
        self._head = Linear(self._embeddings if head is None else head)
        del head
        self._layers = [self._read_layer(f"{prefix}layers.{i}.") for i in range(config.num_layers)]
        self._final_norm = self._read(f"{prefix}norm.weight", config.hidden_size)
        self._frequencies = config.rope_frequencies.to(device)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(name, shape, self.dtype, self.device)

    def _read_fused(self, prefix: str, rows: dict[str, int], columns: int, bias: bool) -> Linear:
        weights = [self._read(f"{prefix}{name}.weight", n, columns) for name, n in rows.items()]
        biases = [self._read(f"{prefix}{name}.bias", n) for name, n in rows.items() if bias]
        return Linear(torch.cat(weights), torch.cat(biases) if bias else None)

    def _read_layer(self, prefix: str) -> _Layer:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
        qk_norm = None
        if config.qk_norm:
            q_norm = self._read(f"{attention}q_norm.weight", config.head_dim)
            k_norm = self._read(f"{attention}k_norm.weight", config.head_dim)
            qk_norm = torch.stack([q_norm] * config.num_heads + [k_norm] * config.num_kv_heads)
        qkv_rows = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        gate_up_rows = {"gate_proj": inner, "up_proj": inner}
        return _Layer(
            attention_norm=self._read(f"{prefix}input_layernorm.weight", hidden),
            qkv=self._read_fused(attention, qkv_rows, hidden, config.qkv_bias),
            qk_norm=qk_norm,
            output=self._read_fused(attention, {"o_proj": hidden}, q_size, config.output_bias),
            mlp_norm=self._read(f"{prefix}post_attention_layernorm.weight", hidden),
            gate_up=self._read_fused(mlp, gate_up_rows, hidden, config.mlp_bias),
            down=self._read_fused(mlp, {"down_proj": hidden}, inner, config.mlp_bias),
        )

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(token_ids, self._embeddings)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden).float()

    def forward(
        self, hidden: torch.Tensor, positions: torch.Tensor, attention: PagedAttention
    ) -> torch.Tensor:
        """Run `[tokens, hidden]` embeddings, which it overwrites, to the normed hidden states."""
        config = self.config
        heads, head_dim, eps = config.num_heads, config.head_dim, config.norm_eps
        tokens, width = len(hidden), (config.hidden_size,)
        cos, signed_sin = self._rotation(positions)
        for index, layer in enumerate(self._layers):
            normed = torch.rms_norm(hidden, width, layer.attention_norm, eps)
            qkv = layer.qkv(normed).view(tokens, -1, head_dim)
            qk = qkv[:, : heads + config.num_kv_heads]
            if layer.qk_norm is not None:
                torch.mul(torch.rms_norm(qk, (head_dim,), None, eps), layer.qk_norm, out=qk)
            swapped = qk.roll(head_dim // 2, -1)
            qk.mul_(cos).addcmul_(swapped, signed_sin)
            hidden += layer.output(attention(index, qkv[:, :heads], qkv[:, heads:]))
            gate, up = layer.gate_up(torch.rms_norm(hidden, width, layer.mlp_norm, eps)).chunk(2, 1)
            hidden += layer.down(F.silu(gate).mul_(up))
        return torch.rms_norm(hidden, width, self._final_norm, eps)

    def _rotation(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)
