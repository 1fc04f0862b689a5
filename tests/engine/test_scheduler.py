import random

import pytest

from omni_runtime import SamplingParams
from omni_runtime.engine.scheduler import Scheduler
from omni_runtime.engine.sequence import Sequence


def sequence(length):
    return Sequence("r", SamplingParams(), [0] * length)


def test_a_long_prompt_is_chunked_beside_a_live_reply():
    scheduler, long, live = Scheduler(100, 4, 8, 10), sequence(25), sequence(1)
    scheduler.add(live)
    scheduler.add(long)
    steps = []
    for _ in range(3):
        slices = scheduler.schedule()
        steps.append([(piece.sequence is live, piece.length) for piece in slices])
        for piece in slices:
            piece.sequence.num_cached = piece.end
        live.token_ids.append(0)
    assert steps == [[(True, 1), (False, length)] for length in (9, 9, 7)]


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_finishes_within_the_limits_and_returns_every_page(seed):
    rng = random.Random(seed)
    max_seqs, max_tokens = rng.randint(1, 6), rng.randint(1, 20)
    scheduler = Scheduler(12, 4, max_seqs, max_tokens)
    arriving, final_length = [sequence(rng.randint(1, 24)) for _ in range(30)], {}
    for _ in range(20_000):
        if arriving and rng.random() < 0.3:
            scheduler.add(new := arriving.pop())
            final_length[new] = len(new.token_ids) + rng.randint(1, 24)
        if final_length and rng.random() < 0.01:
            scheduler.remove(aborted := rng.choice(list(final_length)))
            del final_length[aborted]
        assert scheduler.has_work() == bool(final_length)
        slices = scheduler.schedule()
        pages = [page for live in final_length for page in live.pages]
        assert len(set(pages)) == len(pages) == 12 - scheduler.num_free_pages
        assert len(slices) <= max_seqs
        assert sum(piece.length for piece in slices) <= max_tokens
        for piece in slices:
            live = piece.sequence
            assert piece.start == live.num_cached < piece.end <= 4 * len(live.pages)
            live.num_cached = piece.end
            if not live.num_uncached:
                live.token_ids.append(0)
            if len(live.token_ids) == final_length[live]:
                scheduler.remove(live)
                del final_length[live]
        if not arriving and not final_length:
            break
    assert not final_length
    assert scheduler.num_free_pages == 12
