"""The overlapped loop gives what the plain one gives."""

import random
from collections import deque

import pytest
from tiny_engine import (
    assert_same,
    drain,
    engine_for,
    random_decoder,
    random_ids,
    random_rows,
    request,
    run,
    steps,
)

from omni_runtime.engine.sequence import CrossSpan

OPTIONS = [
    {"temperature": 0},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "top_k": 9},
    {"stop_token_ids": list(range(0, 200, 9)), "min_tokens": 2},
    {"prompt_logprobs": 1, "logprobs": None},
]


@pytest.fixture(scope="module")
def decoder():
    return random_decoder(num_layers=3, rope_sections=(2, 3, 3), cross_layers=(1,))


def traffic(seed):
    rng = random.Random(seed)
    for index in range(14):
        prompt = random_ids(30, rng.randrange(2))[: rng.randint(5, 30)]
        fields = [
            {"hidden_from": rng.randrange(30), "reads_last_token": True},
            {"forced_ids": deque(range(1, 6)), "hidden_from": 3},
            {"embeddings": [(2, random_rows(3))]},
            {"added_rows": [*random_rows(3)], "last_row_repeats": True},
            {"cross_states": [random_rows(5)], "cross_spans": [CrossSpan(2, [range(5)])]},
        ]
        yield request(
            str(index), prompt, rng.randint(1, 16), rng.choice(OPTIONS), **rng.choice(fields)
        )


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_with_holds_and_preemption(decoder, seed):
    limits = {"pages": 14, "max_num_batched_tokens": 24, "enable_prefix_caching": bool(seed % 2)}
    engine = engine_for(decoder, async_scheduling=True, **limits)
    rng, results = random.Random(seed), {}
    for sequence in traffic(seed):
        engine.add(sequence)
        engine.hold(str(rng.randrange(14)), rng.random() < 0.5)
        steps(engine, 3, results)
    for index in range(14):
        engine.hold(str(index), False)
    assert_same(drain(engine, results), run(engine_for(decoder), traffic(seed)))
    assert engine.scheduler.num_preemptions
    assert engine.scheduler.num_free_pages == 14


def test_each_step_is_launched_before_the_one_before_it_is_collected(decoder, monkeypatch):
    engine, calls = engine_for(decoder, async_scheduling=True), []
    for name in ("launch", "collect"):
        real = getattr(engine.runner, name)
        monkeypatch.setattr(
            engine.runner, name, lambda *a, n=name, f=real: calls.append(n) or f(*a)
        )
    run(engine, [request("r", random_ids(5), 3)])
    assert calls == ["launch", "launch", "collect", "launch", "collect", "collect"]


@pytest.mark.parametrize("gap", [0, 1, 2])
def test_turns_that_stop_and_prompts_that_end_while_a_step_is_in_flight(decoder, gap):
    def converse(engine):
        results, stops = {}, {"stop_token_ids": list(range(0, 200, 4))}
        engine.add(request("r", [], 99, stops, prompt_complete=False, resumable=True))
        for turn in range(5):
            engine.extend("r", random_ids(4 + turn, turn), last=False)
            steps(engine, gap, results)
            engine.extend("r", [], last=True)
            while sum(bool(r.finish_reason) for r in results.get("r", ())) <= turn:
                steps(engine, 1, results)
        return results

    plain, overlapped = (converse(engine_for(decoder, async_scheduling=on)) for on in (False, True))
    assert_same(overlapped, plain)


def test_a_reply_waits_for_its_next_added_row(decoder):
    rows = [*random_rows(6)]
    expected = run(engine_for(decoder), [request("r", [1, 2], 7, added_rows=rows)])
    engine, results = engine_for(decoder, async_scheduling=True), {}
    engine.add(sequence := request("r", [1, 2], 7, added_rows=[]))
    for count in (2, 3, 6):
        sequence.added_rows = rows[:count]
        drain(engine, results)
        assert sequence.num_sampled == count + 1
    assert_same(results, expected)


def test_a_request_that_takes_the_id_of_one_in_flight_gets_nothing_of_it(decoder):
    expected = run(engine_for(decoder), [request("r", random_ids(9, 1))])
    engine = engine_for(decoder, async_scheduling=True)
    engine.add(request("r", random_ids(9)))
    steps(engine, 3, {})
    engine.drop("r")
    assert_same(run(engine, [request("r", random_ids(9, 1))]), expected)
