"""The layers of a decoder that reads an encoder, run by cross_layers.c in one call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..model.attention import PagedAttention
from .layers import packed_step
from .library import CrossLayer, Norm, Source, address
from .matrix import PackedLinear

if TYPE_CHECKING:
    from ..model.decoder import DecoderConfig

_NORMS = ("attention_norm", "cross_norm", "mlp_norm")
_LINEARS = ("qkv", "output", "query", "cross_output", "up", "down")


class Attended(NamedTuple):
    """What one sequence attends to, besides its tokens."""

    keys: torch.Tensor
    """`[layers, heads, head dim, rows]`."""
    values: torch.Tensor
    """`[layers, heads, rows, head dim]`."""
    bias: torch.Tensor
    """For each row, added to its scores."""
    gaze: torch.Tensor
    """`[positions, rows]`. A position's row is set to the sum of its watched heads' weights."""


class FusedCrossLayers:
    """A layer has the norms and projections named above, and `watched`, a flag for each head."""

    def __init__(self, config: "DecoderConfig", layers: Sequence[Any]) -> None:
        self._config, self._layers, self._kernels = config, layers, layers[0].qkv.kernels
        self._structs = (CrossLayer * len(layers))()
        for index, layer in enumerate(layers):
            norms = [getattr(layer, name) for name in _NORMS]
            self._structs[index] = CrossLayer(
                *(Norm(address(norm.weight), address(norm.bias)) for norm in norms),
                *(getattr(layer, name).matrix for name in _LINEARS),
                address(layer.watched),
            )

    @staticmethod
    def can_run(config: "DecoderConfig", layers: Sequence[Any]) -> bool:
        """The kernels work on whole vectors of 8 floats."""
        return (
            isinstance(layers[0].qkv, PackedLinear)
            and layers[0].watched.dtype == torch.float32
            and config.head_dim % 8 == config.intermediate_size % 8 == 0
        )

    def run(
        self,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        attention: PagedAttention,
        sources: list[Attended],
    ) -> None:
        """Updates `hidden`, the cache and each gaze in place. There is a source for each slice."""
        config, structs = self._config, (Source * len(sources))()
        for index, (source, piece) in enumerate(zip(sources, attention.slices, strict=True)):
            rows = len(source.bias)
            size = len(self._layers) * config.hidden_size * rows
            sizes = (source.keys.numel(), source.values.numel(), source.gaze.shape[1])
            if sizes != (size, size, rows) or piece.end > len(source.gaze):
                raise ValueError("a sequence's keys, values, bias and gaze do not fit each other")
            structs[index] = Source(*map(address, source), rows)
        step = packed_step(config, hidden, positions, attention)
        self._kernels.call("run_cross_layers", step, self._structs, len(self._layers), structs)
