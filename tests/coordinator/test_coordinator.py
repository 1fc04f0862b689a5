"""Recovery, containment and back-pressure, in a simulation that controls every order of events."""

import pytest
from simulation import KILL, PAGES, RAISE, Simulation

from omni_runtime import EngineDeadError, EngineGenerateError
from omni_runtime.worker import attempt as run

THINKER, TALKER, VOCODER = (0, 0), (1, 0), (2, 0)


def errors(simulation):
    return [reply.ticket.error for reply in simulation.replies if reply.ticket.error]


@pytest.mark.parametrize("seed", range(30))
def test_every_request_ends_once_and_whole_whatever_the_order(seed, monkeypatch):
    monkeypatch.setattr(run, "MAX_KEPT_BYTES", [64_000_000, 5000][seed % 2])
    monkeypatch.setattr(run, "MAX_KEPT_BY_ALL", [256_000_000, 20_000][seed % 4 == 2])
    monkeypatch.setattr("omni_runtime.coordinator.courier._LARGE_BYTES", [40, 2**16][seed % 4 == 1])
    shapes = {
        "max_requests": [3, 100][seed % 3 > 0],
        "max_unread_bytes": [4000, 10**6][seed % 5 > 0],
        **{f"stage_{i}_num_replicas": 1 + (seed >> i) % 2 for i in range(3)},
        **{f"stage_{i}_max_queued_chunks": [2, 64][seed % 7 > 2] for i in (1, 2)},
    }
    simulation = Simulation(seed, **shapes)
    rng = simulation.rng

    def submit():
        prompt = [7] * rng.randint(0, 9) + rng.choices(range(3), k=rng.randint(1, 20))
        modalities = rng.choice([["text"], ["audio"], ["text", "audio"], ["text", "audio"]])
        simulation.submit(prompt, rng.randint(1, 30), modalities)

    simulation.misbehave(2500, submit)
    simulation.check()
    assert len(simulation.replies) > 10
    for reply in simulation.replies:
        if reply.ticket.error:  # Bad luck cannot be told from guilt.
            assert "alone in 3 crashes" in str(reply.ticket.error)
            assert reply.deaths_in_a_row >= 3


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("poison", "cause"), [(KILL, "alone in 3 crashes"), (RAISE, "step broke")])
def test_only_the_requests_that_break_a_stage_fail(poison, cause, seed):
    simulation = Simulation(seed)
    guilty = sorted(simulation.rng.sample(range(9), 1 + seed % 3))
    for index in range(9):
        simulation.submit([poison if index in guilty else 1, 2, 3], 12)
    simulation.check()
    assert [reply.ticket.index for reply in simulation.replies if reply.ticket.error] == guilty
    for error in errors(simulation):
        assert isinstance(error, EngineGenerateError)
        assert cause in str(error)


def test_a_retried_culprit_does_not_fail_its_stage_but_a_run_of_culprits_does():
    simulation, states = Simulation(), []
    for _ in range(4):
        reply = simulation.submit([KILL], 12, ["text"])
        while not reply.ends:
            simulation.advance()
        states.append(simulation.coordinator._router.replicas[0].state)
    assert states == ["restarting"] * 3 + ["failed"]
    with pytest.raises(EngineDeadError, match="keeps failing"):
        simulation.coordinator.check_health()
    simulation.submit([1], 12)
    simulation.check()
    assert len(errors(simulation)) == 4


@pytest.mark.parametrize("seed", range(3))
def test_no_number_of_culprits_fails_the_requests_behind_them(seed):
    simulation = Simulation(seed)
    for first in [KILL] * 6 + [1] * 3:
        simulation.submit([first, 2, 3], 12)
    simulation.check()
    assert [bool(reply.ticket.error) for reply in simulation.replies] == [True] * 6 + [False] * 3
    assert {error.summary for error in errors(simulation)} == {
        "stage 'writer' crashed or hung 3 times on this request"
    }


@pytest.mark.parametrize("victim", [THINKER, VOCODER])
def test_two_unrelated_deaths_do_not_break_up_the_batches_of_a_backlog(victim):
    def rounds(kills):
        simulation = Simulation()
        replies = [simulation.submit([1, index], 20) for index in range(30)]
        count = 0
        while not all(reply.ends for reply in replies):
            simulation.lockstep()
            if (count := count + 1) in kills:
                simulation.kill(victim)
                simulation.revive(victim)
                simulation.revive(victim)
        simulation.check()
        assert not errors(simulation)
        return count

    assert rounds(kills=(30, 70)) < 1.5 * rounds(kills=())


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
@pytest.mark.parametrize("layout", [{}, {"stage_1_process": "p", "stage_2_process": "p"}])
@pytest.mark.parametrize("address", [THINKER, VOCODER])
def test_a_stage_that_fails_on_a_full_batch_gets_smaller_ones(address, layout, error, monkeypatch):
    monkeypatch.setattr(run, "MAX_KEPT_BYTES", 5000)
    simulation = Simulation(stage_1_max_queued_chunks=4, stage_2_max_queued_chunks=4, **layout)
    stage, failures = simulation.stages[address], []
    real_step = stage.step

    def step():
        if len(stage.live) > 2 and len(failures) < (20 if error is MemoryError else 4):
            failures.append(len(stage.live))
            raise error
        return real_step()

    stage.step = step
    for _ in range(8):
        simulation.submit([1, 2], 20)
    simulation.check()
    assert not errors(simulation)
    assert 0 < len(failures) < 20


def test_after_a_cuda_error_requests_wait_for_the_next_process():
    simulation = Simulation()

    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    simulation.stages[THINKER].prepare = fail
    for _ in range(2):
        simulation.submit([1], 9)
    simulation.settle(ticks=1)
    assert "CUDA error" in simulation.loops[THINKER].fatal_error
    simulation.kill(THINKER)
    simulation.check()
    assert not errors(simulation)


def test_text_goes_on_while_the_talker_is_dead_and_speech_follows_its_restart():
    simulation = Simulation()
    simulation.kill(TALKER)
    simulation.revive(TALKER)
    text, spoken = simulation.submit([1], 9, ["text"]), simulation.submit([2], 9)
    simulation.settle(frozen=[TALKER])
    assert text.ends and not spoken.ends
    assert spoken.of("text")[-1].finished
    simulation.check()
    assert not errors(simulation)


def test_a_producer_with_too_much_to_keep_waits_for_its_consumer(monkeypatch):
    monkeypatch.setattr(run, "MAX_KEPT_BYTES", 5000)
    simulation = Simulation()
    simulation.kill(TALKER)
    simulation.revive(TALKER)
    reply = simulation.submit([1], 30)
    simulation.settle(frozen=[TALKER])
    assert len(reply.deltas) == 6
    simulation.check()
    assert simulation.loops[THINKER].totals["stepped"] == 30


def test_many_requests_share_one_cap_on_what_is_kept_for_a_replay(monkeypatch):
    monkeypatch.setattr(run, "MAX_KEPT_BY_ALL", 30_000)
    simulation, most = Simulation(), 0
    for _ in range(6):
        simulation.submit([1], 20)
    for step in range(200):
        simulation.lockstep()
        most = max(most, sum(len(r._kept) for r in simulation.loops[THINKER]._attempts.values()))
        if step == 30:
            simulation.kill(TALKER)
    simulation.check()
    assert not errors(simulation)
    assert 20 < most <= 36  # Of 120 chunks, which count for 1,000 bytes or more.
    assert not simulation.loops[THINKER]._kept.num_bytes


def test_a_stage_that_cannot_start_again_fails_requests_at_once_until_it_does():
    simulation = Simulation()
    coordinator, waiting = simulation.coordinator, simulation.submit([1], 9)
    simulation.kill(TALKER)
    simulation.revive(TALKER)
    pauses = [coordinator.on_death(simulation.plans[TALKER], "no weights", True) for _ in range(5)]
    assert pauses == sorted(pauses) and 0 < pauses[0] < pauses[-1] <= 30
    simulation.settle(ticks=1, frozen=[TALKER])
    for reply in (waiting, simulation.submit([1], 9)):
        assert isinstance(reply.ticket.error, EngineDeadError)
        assert "no weights" in str(reply.ticket.error)
    with pytest.raises(EngineDeadError, match="no weights; it keeps failing"):
        coordinator.check_health()
    simulation.submit([1], 9, ["text"])
    simulation.start(TALKER)
    coordinator.check_health()
    simulation.submit([1], 9)
    simulation.check()
    assert len(errors(simulation)) == 2


def test_a_stalled_vocoder_stops_its_producers_but_not_text_requests():
    simulation = Simulation(stage_1_max_queued_chunks=2, stage_2_max_queued_chunks=2)
    spoken, text = simulation.submit([1], 4 * PAGES - 2), simulation.submit([2], 90, ["text"])
    simulation.settle(frozen=[VOCODER])
    assert 0 < len(spoken.of("text")) < 20
    assert text.ends
    simulation.check()
    assert not errors(simulation)


def test_a_slow_reader_holds_up_only_its_own_request():
    simulation = Simulation(max_unread_bytes=10_000)
    slow, quick = simulation.submit([1], 60), simulation.submit([2], 60)
    simulation.settle(is_reading=lambda reply: reply is quick)
    assert quick.ends and not slow.ends
    assert len(slow.deltas) < 15
    assert not any(stage.live for stage in simulation.stages.values())
    simulation.check()
    assert not errors(simulation)


def test_many_slow_readers_share_one_bound():
    simulation = Simulation(max_unread_bytes=32_000)
    slow = [simulation.submit([1], 60, ["text"]) for _ in range(32)]
    simulation.settle(is_reading=lambda reply: False)
    assert 16 * 32_000 < sum(reply.ticket.unread_bytes for reply in slow) < 20 * 32_000
    late, quick = (simulation.submit([2], 60, ["text"]) for _ in range(2))
    simulation.settle(is_reading=lambda reply: reply is quick)
    assert quick.ends and late.ticket.is_parked and late.ticket.unread_bytes <= 4000
    simulation.check()
    assert not errors(simulation)


def test_past_the_admission_limit_requests_wait_their_turn():
    simulation = Simulation(max_requests=2)
    replies = [simulation.submit([1], 5) for _ in range(6)]
    while simulation.advance():
        assert sum(bool(reply.deltas) and not reply.ends for reply in replies) <= 2
    simulation.check()
    assert not errors(simulation)


def test_requests_take_the_least_loaded_replica_and_of_equals_the_nearest():
    simulation = Simulation(stage_0_num_replicas=2, stage_1_num_replicas=2)
    simulation.submit([1], 5, ["text"])
    routes = [simulation.submit([1], 5).ticket.attempts for _ in range(2)]
    assert [(route[0].hop.replica, route[1].hop.replica) for route in routes] == [(1, 1), (0, 0)]
