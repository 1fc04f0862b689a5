"""The caller as a producer of chunks, in the simulation."""

import math

import pytest
from simulation import Simulation

from omni_runtime.worker import attempt as run

THINKER = (0, 0)
FED = {"stage_0_class": "toy_stages:Dictation"}
NARROW = {f"stage_{stage_id}_max_queued_chunks": 2 for stage_id in range(3)}


@pytest.mark.parametrize("seed", range(16))
def test_each_piece_is_spoken_once_and_in_order_whatever_happens(seed, monkeypatch):
    monkeypatch.setattr(run, "MAX_KEPT_BYTES", [64_000_000, 5000][seed % 2])
    monkeypatch.setattr("omni_runtime.coordinator.courier._LARGE_BYTES", [-1, 2**16][seed % 3 > 0])
    shapes = {
        "max_requests": [3, 100][seed % 3 < 2],
        "max_unread_bytes": [4000, 10**6][seed % 5 > 0],
        **{f"stage_{i}_num_replicas": 1 + (seed >> i) % 2 for i in range(3)},
        **{f"stage_{i}_max_queued_chunks": [1, 3, 64][(seed + i) % 3] for i in range(3)},
    }
    simulation = Simulation(seed, **FED, **shapes)
    rng = simulation.rng

    def submit():
        modalities = rng.choice([["text"], ["audio"], ["text", "audio"]])
        if rng.random() < 0.25:
            simulation.submit([1, 2], rng.randint(1, 20), modalities)
        else:
            simulation.submit_in_pieces(rng.randint(0, 30), modalities)

    simulation.misbehave(2500, submit)
    simulation.check()
    assert sum(len(reply.fed) for reply in simulation.replies) > 100
    for reply in simulation.replies:
        assert reply.ticket.error is None or reply.deaths_in_a_row >= 3


def test_an_endless_source_is_held_back_by_a_slow_stage_and_also_in_a_replay():
    simulation = Simulation(**FED, **NARROW)
    reply = simulation.submit_in_pieces(math.inf)
    simulation.settle(frozen=[(2, 0)])
    assert 0 < (count := len(reply.fed)) < 40
    simulation.kill(THINKER)
    simulation.settle(frozen=[(2, 0)])
    assert count <= len(reply.fed) < 40
    simulation.abort(reply)
    simulation.check()


def test_an_endless_source_is_held_back_by_a_slow_reader():
    simulation = Simulation(**FED, **NARROW, max_unread_bytes=10_000)
    reply = simulation.submit_in_pieces(math.inf)
    simulation.settle(is_reading=lambda reply: False)
    assert reply.ticket.is_parked and len(reply.fed) < 60
    reply.length = 80
    simulation.check()


def test_a_suspect_whose_source_has_stalled_keeps_no_one_out():
    simulation = Simulation(**FED)
    stalled = [simulation.submit_in_pieces(5) for _ in range(2)]
    simulation.stalled.update(stalled)
    for _ in range(3):
        simulation.settle(ticks=1)
        simulation.kill(THINKER)
    other = simulation.submit([1], 5)
    simulation.settle()
    assert other.ends
    simulation.stalled.clear()
    simulation.check()
    assert not any(reply.ticket.error for reply in simulation.replies)
