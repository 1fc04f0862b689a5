"""A reply is the same after a replay, a hold, or a step that ran out of memory."""

from collections import deque

import pytest
import torch
from tiny_engine import (
    assert_same,
    drain,
    engine_for,
    random_decoder,
    random_ids,
    request,
    run,
    steps,
)

PROMPT = random_ids(13)


@pytest.fixture(scope="module")
def decoder():
    return random_decoder()


def asking(name="r", prompt=PROMPT, **fields):
    sampling = {"prompt_logprobs": 1, "frequency_penalty": 0.5}
    return request(name, prompt, 12, sampling, hidden_from=10, **fields)


@pytest.mark.parametrize("max_tokens", [5, 64])
@pytest.mark.parametrize("count", [1, 7, 12])
def test_a_replay_reports_all_that_the_first_run_did_and_draws_on(decoder, count, max_tokens):
    expected = run(engine_for(decoder), [first := asking()])
    engine = engine_for(decoder, max_num_batched_tokens=max_tokens)
    assert_same(run(engine, [asking(forced_ids=deque(first.sampled_ids[:count]))]), expected)


def test_forced_tokens_beat_the_draws_take_one_step_and_end_at_a_stop_token(decoder):
    engine = engine_for(decoder)
    engine.add(asking(forced_ids=deque([5, 6, 7, 8]), eos_token_ids=frozenset([7])))
    results = engine.step()
    assert [(r.token_id, r.finish_reason) for r in results] == [(5, None), (6, None), (7, "stop")]
    assert not engine.has_work()


@pytest.mark.parametrize(("pages", "preemptions"), [(None, 0), (7, 1)])
def test_a_held_reply_waits_gives_way_and_resumes_unchanged(decoder, pages, preemptions):
    other = random_ids(14, 1)
    expected = run(engine_for(decoder), [asking(), asking("other", other)])
    engine = engine_for(decoder, pages)
    engine.add(held := asking())
    results = steps(engine, 3, {})
    engine.hold("r", True)
    assert not engine.has_work()
    engine.add(second := asking("other", other))
    drain(engine, results)
    assert (held.num_sampled, second.num_sampled) == (3, 12)
    assert engine.scheduler.num_preemptions == preemptions
    engine.hold("r", False)
    assert_same(drain(engine, results), expected)


def run_out_of_memory(monkeypatch, decoder, method, max_rows, error=torch.OutOfMemoryError):
    """It fails after its work is done, so the cache has been written. Returns each call's rows."""
    sizes, original = [], getattr(decoder, method)

    def limited(rows, *others):
        sizes.append(len(rows))
        result = original(rows, *others)
        if len(rows) > max_rows:
            raise error("no room")
        return result

    monkeypatch.setattr(decoder, method, limited)
    return sizes


@pytest.mark.parametrize(
    ("method", "max_rows", "first_sizes"), [("forward", 10, [36, 18, 9, 9]), ("logits", 2, [4])]
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_out_of_memory_shrinks_and_changes_no_result(
    decoder, monkeypatch, method, max_rows, first_sizes, overlaps
):
    def batch():
        return [request(str(i), random_ids(9, i), hidden_from=4) for i in range(4)]

    expected = run(engine_for(decoder), batch())
    sizes = run_out_of_memory(monkeypatch, decoder, method, max_rows)
    assert_same(run(engine_for(decoder, async_scheduling=overlaps), batch()), expected)
    assert sizes[: len(first_sizes)] == first_sizes


def test_running_out_of_memory_while_scoring_a_prompt_loses_no_entry(decoder, monkeypatch):
    expected = run(engine_for(decoder), [asking()])
    run_out_of_memory(monkeypatch, decoder, "logits", 4)
    assert_same(run(engine_for(decoder), [asking()]), expected)


def test_steps_grow_back_once_there_is_memory(decoder, monkeypatch):
    monkeypatch.setattr("omni_runtime.engine.scheduler._STEPS_BEFORE_GROWING", 1)
    engine = engine_for(decoder, max_num_batched_tokens=16)
    engine.add(request("r", random_ids(90)))
    with monkeypatch.context() as patch:
        run_out_of_memory(patch, decoder, "forward", 0)
        assert engine.step() == engine.step() == []
    sizes = run_out_of_memory(monkeypatch, decoder, "forward", 99)
    steps(engine, 6, {})
    assert sizes == [4, 8, 8, 16, 16, 16]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_an_error_that_shrinking_cannot_cure_is_raised(decoder, monkeypatch, error):
    sizes = run_out_of_memory(monkeypatch, decoder, "forward", 0, error)
    with pytest.raises(error, match="no room"):
        run(engine_for(decoder), [request("r", random_ids(4))])
    assert sizes == ([4] if error is RuntimeError else [4, 2, 1])
