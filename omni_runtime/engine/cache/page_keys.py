"""Names a full page by all that its keys and values depend on, earlier pages included."""

import hashlib
import itertools
from collections.abc import Iterator

import torch

from ..sequence import Sequence


def page_keys(sequence: Sequence, count: int, page_size: int) -> list[bytes]:
    """The sequence's own list of keys, grown to at least `count`."""
    if sequence.cross_states and not sequence.cross_digests:
        sequence.cross_digests = [_digest(states) for states in sequence.cross_states]
    keys = sequence.page_keys
    for index in range(len(keys), count):
        inputs = list(_inputs(sequence, index * page_size, (index + 1) * page_size))
        keys.append(hashlib.sha256(repr((keys[-1:], inputs)).encode()).digest())
    return keys


def _inputs(sequence: Sequence, start: int, end: int) -> Iterator[tuple[object, ...]]:
    """They must not tell a reply from a prompt, or the next turn would not find its pages."""
    if start == 0:
        yield "salt", sequence.cache_salt
    yield "tokens", sequence.token_ids[start:end]
    if sequence.positions is not None:
        yield "positions", sequence.three_axes(start, end)
    for position, rows in sequence.given_rows(start, end):
        yield "embeddings", position, _digest(rows)
    for position, row in sequence.rows_to_add(start, end):
        yield "added", position, _digest(row)
    spans = sequence.cross_spans
    for span, until in zip(spans, [*(later.start for later in spans[1:]), end], strict=False):
        if (first := max(span.start, start)) < min(until, end):
            seen = [list(_states_in(sequence, rows)) for rows in span.visible]
            yield "cross", first, span.with_mlp, seen


def _states_in(sequence: Sequence, rows: range) -> Iterator[tuple[bytes, int, int]]:
    """Each of the `cross_states` that has some of these rows, and where they lie in it."""
    edges = itertools.accumulate(map(len, sequence.cross_states), initial=0)
    for digest, (start, end) in zip(sequence.cross_digests, itertools.pairwise(edges), strict=True):
        if max(start, rows.start) < min(end, rows.stop):
            yield digest, rows.start - start, rows.stop - start


def _digest(rows: torch.Tensor) -> bytes:
    digest = hashlib.sha256(repr((rows.shape, rows.dtype)).encode())
    digest.update(rows.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
