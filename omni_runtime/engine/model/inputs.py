"""A batch, as the decoder's inputs."""

import torch

from ..batch import Batch
from ..sequence import Sequence
from ..transfer import upload
from .decoder import BaseDecoder


def positions_of(batch: Batch[Sequence], decoder: BaseDecoder) -> list[list[int]]:
    """`[tokens, axes]`."""
    if decoder.config.rope_sections:
        return [axes for s, p in batch.slices.items() for axes in s.three_axes(p.start, p.end)]
    return [[position] for p in batch.slices.values() for position in range(p.start, p.end)]


def embed(batch: Batch[Sequence], tokens: torch.Tensor, decoder: BaseDecoder) -> torch.Tensor:
    rows = decoder.embed(tokens)
    for sequence, piece, shift in batch.placed():
        for position, given in sequence.given_rows(piece.start, piece.end):
            rows[position + shift : position + shift + len(given)] = upload(given, rows.device)
        for position, added in sequence.rows_to_add(piece.start, piece.end):
            rows[position + shift] += upload(added, rows.device)
    return rows
