"""The flow's encoder: speech codes to `mu`, two frames a code."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from omni_runtime.engine.model.linear import Linear
from omni_runtime.engine.transfer import upload

from ...parts import sinusoid_angles
from ..files import EncoderConfig, FlowConfig
from .layers import Layer, Reader

LOOKAHEAD = 3
KEPT_TAIL_FRAMES = 100


def kept_after_trim(entries: list[int], prompt_frames: int) -> list[int]:
    """The makers' rule for every attention cache. It is odd, but the audio depends on it."""
    if len(entries) <= prompt_frames + KEPT_TAIL_FRAMES:
        return entries
    return entries[:prompt_frames] + entries[-KEPT_TAIL_FRAMES:]


@dataclass
class EncoderState:
    lookahead_history: torch.Tensor
    upsampler_history: torch.Tensor
    code_cache: torch.Tensor
    """`[blocks, keys and values, heads, positions, head size]`, oldest first."""
    frame_cache: torch.Tensor

    def trim(self, prompt_frames: int) -> None:
        frames, codes = (list(range(c.shape[3])) for c in (self.frame_cache, self.code_cache))
        kept = upload(kept_after_trim(frames, prompt_frames), self.frame_cache.device)
        self.frame_cache = self.frame_cache[:, :, :, kept]
        # The makers store this one twice in a row, trim that, and read back its first half.
        doubled = kept_after_trim(codes + codes, prompt_frames)
        first_half = upload(doubled[: len(doubled) // 2], kept.device)
        self.code_cache = self.code_cache[:, :, :, first_half]


class _Block:
    """Attention with relative positions, then a feed-forward layer."""

    def __init__(self, read: Reader, config: EncoderConfig) -> None:
        width, self._heads = config.output_size, config.attention_heads
        attention = read.at("self_attn")
        self._attention_norm = read.norm("norm_mha", width, 1e-12)
        self._qkv = attention.fused(["linear_q", "linear_k", "linear_v"], width, width)
        self._content_bias, self._position_bias = (
            attention.tensor(f"pos_bias_{name}", self._heads, width // self._heads)[:, None]
            for name in "uv"
        )
        self._position = Linear(attention.tensor("linear_pos.weight", width, width))
        self._output = attention.linear("linear_out", width, width)
        self._feed_norm = read.norm("norm_ff", width, 1e-12)
        self._up = read.linear("feed_forward.w_1", config.linear_units, width)
        self._down = read.linear("feed_forward.w_2", width, config.linear_units)

    def __call__(
        self, x: torch.Tensor, distances: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        """`cache` ends with room for the new keys and values."""
        new, total = len(x), cache.shape[2]
        qkv = self._qkv(self._attention_norm(x)).view(new, 3, self._heads, -1).permute(1, 2, 0, 3)
        queries, cache[:, :, -new:] = qkv[0], qkv[1:]
        table = self._position(distances).view(len(distances), self._heads, -1).permute(1, 2, 0)
        by_distance = (queries + self._position_bias) / math.sqrt(queries.shape[2]) @ table
        # Each query reads the table from one place further left than the one before it.
        strides = (new * len(distances), len(distances) - 1, 1)
        bias = by_distance.as_strided((self._heads, new, total), strides, new - 1).contiguous()
        attended = F.scaled_dot_product_attention(
            (queries + self._content_bias)[None], cache[:1], cache[1:], bias[None]
        )
        x = x + self._output(attended[0].transpose(0, 1).flatten(1))
        return x + self._down(F.silu(self._up(self._feed_norm(x))))


class FlowEncoder:
    def __init__(self, flow: Reader, config: FlowConfig) -> None:
        read, self._config = flow.at("encoder"), config.encoder
        width = self._config.output_size
        self._table = flow.tensor("input_embedding.weight", config.vocab_size, config.input_size)
        self._embed = _embedding(read.at("embed.out"), width, config.input_size)
        self._look_ahead = read.convolution("pre_lookahead_layer.conv1", width, LOOKAHEAD + 1)
        self._look_back = read.convolution("pre_lookahead_layer.conv2", width, 3)
        self._code_blocks = self._blocks(read.at("encoders"), self._config.num_blocks)
        self._frame_blocks = self._blocks(read.at("up_encoders"), self._config.num_up_blocks)
        self._upsample = read.convolution("up_layer.conv", width, 5)
        self._embed_frames = _embedding(read.at("up_embed.out"), width, width)
        self._final_norm = read.norm("after_norm", width)
        self._project = flow.linear("encoder_proj", config.output_size, width)

    def _blocks(self, read: Reader, count: int) -> list[_Block]:
        return [_Block(read.at(str(index)), self._config) for index in range(count)]

    def empty_state(self) -> EncoderState:
        width, heads = self._config.output_size, self._config.attention_heads
        zeros = self._table.new_zeros
        return EncoderState(
            zeros(2, width),
            zeros(4, width),
            zeros(len(self._code_blocks), 2, heads, 0, width // heads),
            zeros(len(self._frame_blocks), 2, heads, 0, width // heads),
        )

    def __call__(self, codes: list[int], state: EncoderState, last: bool) -> torch.Tensor:
        """`[frames, 80]`. Unless `last`, the final three codes are only looked at."""
        x = self._embed(self._table[upload(codes, self._table.device)])
        if last:
            x = F.pad(x, (0, 0, 0, LOOKAHEAD))
        ahead = F.leaky_relu(self._look_ahead(x))
        x = x[:-LOOKAHEAD] + self._look_back.causal(ahead, state.lookahead_history)
        x, state.code_cache = _run(self._code_blocks, x, state.code_cache)
        x = self._upsample.causal(x.repeat_interleave(2, 0), state.upsampler_history)
        x, state.frame_cache = _run(self._frame_blocks, self._embed_frames(x), state.frame_cache)
        return self._project(self._final_norm(x))


def _embedding(read: Reader, width: int, inputs: int) -> Layer:
    linear, norm = read.linear("0", width, inputs), read.norm("1", width)
    return lambda x: norm(linear(x)) * math.sqrt(width)


def _run(
    blocks: list[_Block], x: torch.Tensor, cache: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cache = F.pad(cache, (0, 0, 0, len(x)))
    # From the last query to the first key, down to the first query to the last key.
    offsets = torch.arange(cache.shape[3] - 1, -len(x), -1, device=x.device)
    angles = sinusoid_angles(offsets, x.shape[1] // 2)
    distances = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
    for block, block_cache in zip(blocks, cache, strict=True):
        x = block(x, distances, block_cache)
    return x, cache
