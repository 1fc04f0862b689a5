"""A step's slices, as the decoder's inputs."""

import torch

from ..scheduler import Slice
from ..transfer import upload
from .decoder import Decoder


def positions_of(slices: list[Slice], decoder: Decoder) -> list[list[int]]:
    """`[tokens, axes]`."""
    if decoder.config.rope_sections:
        return [axes for p in slices for axes in p.sequence.three_axes(p.start, p.end)]
    return [[position] for p in slices for position in range(p.start, p.end)]


def embed(slices: list[Slice], decoder: Decoder) -> torch.Tensor:
    ids = [token for p in slices for token in p.sequence.token_ids[p.start : p.end]]
    rows, first_row = decoder.embed(upload(ids, decoder.device)), 0
    for piece in slices:
        shift = first_row - piece.start
        for position, given in piece.sequence.given_rows(piece.start, piece.end):
            rows[position + shift : position + shift + len(given)] = upload(given, rows.device)
        for position, added in piece.sequence.rows_to_add(piece.start, piece.end):
            rows[position + shift] += upload(added, rows.device)
        first_row += piece.length
    return rows
