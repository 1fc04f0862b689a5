"""The hearing stage in the simulation that controls every order of events."""

import pytest
from hearing_simulation import HearingSimulation

from omni_runtime.coordinator import hearing
from omni_runtime.deploy.schema import HEARING_ID
from omni_runtime.wire.messages import Lost

THINKER, EARS, OTHER_EARS = (0, 0), (HEARING_ID, 0), (HEARING_ID, 1)


@pytest.fixture(autouse=True)
def a_dozen_words_are_long(monkeypatch):
    monkeypatch.setattr(hearing, "_CHECKED_ABOVE_S", 0.012)


def run_until(simulation, condition, **options):
    while not condition():
        assert simulation.advance(**options)


@pytest.mark.parametrize("seed", range(16))
def test_every_request_ends_once_with_its_own_words_whatever_the_order(seed):
    simulation = HearingSimulation(
        seed,
        cache_bytes=[10**6, 1500, 0][seed % 3],
        max_requests=[2, 100][seed % 4 > 0],
        max_unread_bytes=[2000, 10**6][seed % 5 > 1],
        stage_0_num_replicas=1 + seed // 4 % 2,
        hearing_num_replicas=1 + seed % 2,
    )
    rng = simulation.rng

    def submit():
        salt, clips = rng.choice("ab"), rng.choices([1, 4, 25], k=rng.randint(0, 3))
        if rng.random() < 0.25:
            simulation.dictate(rng.randint(1, 30), salt)
        else:
            modalities = rng.choice([["text"], ["audio"], ["text", "audio"]])
            simulation.ask(clips, rng.randint(1, 30), modalities, salt)

    simulation.misbehave(2500, submit)
    simulation.check()
    assert sum(bool(reply.read) for reply in simulation.replies) > 5
    for reply in simulation.replies:
        assert not reply.ticket.error or "alone in 3 crashes" in str(reply.ticket.error)


def test_a_replay_keeps_its_words_though_the_clip_has_been_heard_anew():
    simulation = HearingSimulation(cache_bytes=600)  # Room for one transcript.
    simulation.ask([3])
    simulation.settle(ticks=1)
    slow = simulation.ask([3], 30, ["audio"])  # Its clip goes as a key, so a replay reads it again.
    run_until(simulation, lambda: slow.read, frozen=[(2, 0)])
    for clips in ([4], [3]):
        simulation.ask(clips, modalities=["text"])
        simulation.settle(ticks=1, frozen=[(2, 0)])
    simulation.coordinator.on_messages([Lost(slow.ticket.attempts[0].hop.attempt_id)])
    simulation.check()
    assert len(slow.read) == 2 and slow.ticket.heard != simulation.replies[-1].ticket.heard


def test_clips_take_no_other_requests_place():
    simulation = HearingSimulation(max_requests=2)
    spoken = simulation.ask([1, 2, 3])
    simulation.settle(ticks=1, frozen=[EARS])
    written = simulation.ask([])
    simulation.settle(ticks=1, frozen=[EARS])
    assert (spoken.ends, written.ends) == (0, 1)
    simulation.check()


def test_an_aborted_request_leaves_neither_its_sound_nor_its_check():
    simulation = HearingSimulation()
    checked = simulation.ask([25])
    simulation.settle(ticks=1, frozen=[THINKER, EARS])
    assert len(simulation.coordinator._router.attempts) == 1
    simulation.abort(checked)
    assert not simulation.coordinator._router.attempts

    reader = simulation.coordinator._reader
    decoded, real = simulation.ask([2]), reader.read
    reader.read = lambda *args: (real(*args), simulation.abort(decoded))[0]
    simulation.check()
    assert decoded.was_aborted


def test_a_failed_first_start_fails_only_those_that_wait_for_it():
    simulation = HearingSimulation(hearing_num_replicas=2)
    simulation.broken = {EARS, OTHER_EARS}
    simulation.ask([2]), simulation.dictate(2), simulation.ask([])
    simulation.settle()
    simulation.broken = {OTHER_EARS}
    simulation.ask([2])
    simulation.check()
    assert [bool(reply.ticket.error) for reply in simulation.replies] == [True, True, False, False]
    simulation.broken = set()
    simulation.check()
    assert OTHER_EARS in simulation.loops


def test_no_request_waits_for_a_replica_that_never_started_once_the_other_is_lost():
    simulation = HearingSimulation(hearing_num_replicas=2)
    simulation.broken = {OTHER_EARS}
    simulation.dictate(2)
    simulation.settle(ticks=1)
    simulation.broken.add(EARS)
    simulation.kill(EARS)
    reply = simulation.dictate(2)
    run_until(simulation, lambda: simulation.coordinator._router.by_stage[HEARING_ID][0].cannot_run)
    simulation.settle(frozen=[EARS])
    assert "it is broken" in str(reply.ticket.error)
