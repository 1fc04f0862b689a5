"""The prefix cache: what it reuses, what it must not, and that no result changes."""

import random
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from helpers import build_stage, chat, media, run_stage, tokens_of
from tiny_engine import (
    assert_same,
    drain,
    engine_for,
    random_decoder,
    random_ids,
    random_rows,
    request,
    run,
)

from omni_runtime import Omni, SamplingParams
from omni_runtime.engine.sequence import CrossSpan
from omni_runtime.stage import Prompt, Request
from omni_stages.families.idefics3 import Idefics3
from omni_stages.minicpmo.thinker.stage import MiniCPMOThinker

PROMPT = random_ids(22)


@pytest.fixture(scope="module")
def decoder():
    return random_decoder(num_layers=3, rope_sections=(2, 3, 3), cross_layers=(1,))


def caching(decoder, **settings):
    return engine_for(decoder, enable_prefix_caching=True, **settings)


def reused_in_turn(decoder, *makers, **settings):
    """Each request's reused positions. They run one after another, and as with the cache off."""
    engine, reused = caching(decoder, **settings), []
    for make in makers:
        assert_same(run(engine, [sequence := make()]), run(engine_for(decoder), [make()]))
        reused.append(sequence.num_reused)
    return reused


def asking(prompt, *args, **fields):
    return lambda: request("r", prompt, *args, **fields)


def test_a_second_turn_finds_the_first_turns_prompt_and_reply(decoder):
    run(engine_for(decoder), [first := request("r", PROMPT, 11)])
    turns = asking(PROMPT, 11), asking([*first.token_ids, 1, 2, 3])
    assert reused_in_turn(decoder, *turns) == [0, 32]


def test_reuse_ends_at_the_first_difference_and_before_the_last_token(decoder):
    changed = [*PROMPT[:9], PROMPT[9] + 1, *PROMPT[10:]]
    prompts = PROMPT, changed, PROMPT[4:], PROMPT[:20], PROMPT[:21]
    assert reused_in_turn(decoder, *map(asking, prompts)) == [0, 8, 0, 16, 20]


def with_embeddings(seed):
    rows = torch.cat([random_rows(3), random_rows(4, seed)])
    return request("r", PROMPT, embeddings=[(6, rows)])


def with_positions(seed):
    sequence, positions = request("r", PROMPT), torch.arange(22)[:, None].repeat(1, 3)
    positions[9, 2] -= seed
    sequence.positions = positions
    return sequence


def with_cross_states(seed):
    spans = [CrossSpan(2, [range(5)]), CrossSpan(9, [range(3, 10)])]
    states = [random_rows(5), random_rows(5, seed)]
    return request("r", PROMPT, cross_states=states, cross_spans=spans)


def with_cross_spans(seed):
    spans = [CrossSpan(2, [range(5)]), CrossSpan(9, [range(5)], with_mlp=seed == 1)]
    return request("r", PROMPT, cross_states=[random_rows(5)], cross_spans=spans)


@pytest.mark.parametrize(
    "make", [with_embeddings, with_positions, with_cross_states, with_cross_spans]
)
def test_the_same_tokens_with_other_media_differ_from_where_the_media_do(decoder, make):
    assert reused_in_turn(decoder, lambda: make(1), lambda: make(2), lambda: make(1)) == [0, 8, 20]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "sdpa"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("count", [1, 3], ids=["ends-at-once", "runs-on"])
def test_media_that_overflow_spoil_no_prefix_for_others(dtype, value, count):
    decoder = random_decoder(dtype=dtype, num_kv_heads=4)
    engine, rows = caching(decoder), torch.full((1, 64), value)
    run(engine, [request("bad", PROMPT, count, embeddings=[(21, rows)])])
    expected = run(engine_for(decoder), [request("r", PROMPT)])
    assert_same(run(engine, [request("r", PROMPT)]), expected)


def test_added_rows_are_part_of_a_replys_pages(decoder):
    def replay(seed):
        rows = [*random_rows(5), *random_rows(2, seed)]
        fields = {"added_rows": rows, "last_row_repeats": True, "forced_ids": deque(range(14))}
        return request("r", PROMPT, 20, {"logprobs": None}, hidden_from=34, **fields)

    assert reused_in_turn(decoder, *(partial(replay, seed) for seed in (1, 2, 1))) == [0, 24, 32]


def test_positions_whose_hidden_states_are_wanted_are_computed(decoder):
    run(engine_for(decoder), [drawn := request("r", PROMPT, 12)])
    assert reused_in_turn(
        decoder,
        asking(PROMPT, 12),
        asking(PROMPT, hidden_from=0),
        asking(PROMPT, hidden_from=11),
        asking(PROMPT, hidden_from=22),
        asking(PROMPT, sampling={"prompt_logprobs": 1}),
        lambda: request("r", PROMPT, 12, forced_ids=deque(drawn.sampled_ids)),
    ) == [0, 0, 8, 20, 0, 20]


def test_requests_that_arrive_together_compute_and_store_their_prefix_once(decoder):
    def crowd():
        return [request(str(i), [*PROMPT, i], 2) for i in range(5)]

    engine, sequences = caching(decoder, pages=11), crowd()
    assert_same(run(engine, sequences), run(engine_for(decoder), crowd()))
    assert [sequence.num_reused for sequence in sequences] == [0, 20, 20, 20, 20]
    assert not engine.scheduler.num_preemptions
    run(caching(decoder), sequences := crowd())  # With room for all, the others wait a step.
    assert [sequence.num_reused for sequence in sequences] == [0, 20, 20, 20, 20]


@pytest.mark.parametrize("limit", [{"prefix_cache_tokens": 24}, {"pages": 7}])
def test_the_least_recently_used_pages_go_first_and_from_the_end(decoder, limit):
    a, b, c = (asking(random_ids(length, length), 1) for length in (13, 14, 9))
    assert reused_in_turn(decoder, a, b, a, c, a, b, **limit) == [0, 0, 12, 0, 12, 4]


def test_a_long_job_touches_no_more_pages_than_the_bound_allows(decoder):
    engine, highest = caching(decoder, prefix_cache_tokens=40), 0
    for seed in range(30):
        engine.add(sequence := request("r", random_ids(18, seed), 2))
        engine.step()
        highest = max(highest, *sequence.pages)
        drain(engine)
    assert highest == 10 + 5 - 1 < engine.scheduler.num_pages


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_resumable_sequence_shares_pages_and_never_writes_to_them(decoder, page_size):
    def converse(engine):
        results = {}
        for name in "ab":
            engine.add(sequence := request(name, [], 4, prompt_complete=False, resumable=True))
            for piece, last in ((PROMPT[:12], False), ([], True), (PROMPT[12:], True)):
                sequence.sampling.max_tokens = sequence.num_sampled + 4
                engine.extend(name, piece, last=last)
                drain(engine, results)
        return results, sequence.num_reused

    (results, reused), (expected, _) = (
        converse(engine_for(decoder, page_size=page_size, enable_prefix_caching=on))
        for on in (True, False)
    )
    assert_same(results, expected)
    assert reused >= 16


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_with_holds_aborts_and_preemption_changes_no_result(decoder, seed):
    def traffic():
        rng = random.Random(seed)
        for index in range(14):
            prompt = random_ids(30, rng.randrange(2))[: rng.randint(5, 30)]
            yield request(
                str(index),
                prompt + random_ids(rng.randrange(3), index),
                rng.randint(2, 16),
                {"seed": rng.randrange(2), "logprobs": rng.choice([None, 1])},
                hidden_from=rng.choice([None, None, rng.randrange(30)]),
                forced_ids=deque(range(rng.choice([0, 0, 9]))),
            )

    rng, arriving, results, aborted = random.Random(seed), list(traffic()), {}, set()
    sequences = list(arriving)
    engine = caching(decoder, pages=14, max_num_batched_tokens=24, prefix_cache_tokens=16 * seed)
    for step in range(60):
        if arriving and rng.random() < 0.7:
            engine.add(arriving.pop())
        engine.hold(str(rng.randrange(14)), rng.random() < 0.4)
        if step % 25 == 24 and engine.scheduler.running:
            aborted.add(name := engine.scheduler.running[-1].request_id)
            engine.drop(name)
        for result in engine.step():
            results.setdefault(result.request_id, []).append(result)
        held = {page for sequence in sequences for page in sequence.pages}
        assert len(held) == 14 - engine.scheduler.num_free_pages
    for sequence in sequences:
        engine.hold(sequence.request_id, False)
    drain(engine, results)
    expected = run(engine_for(decoder), [s for s in traffic() if s.request_id not in aborted])
    assert_same({name: results[name] for name in results.keys() - aborted}, expected)
    assert engine.scheduler.num_free_pages == 14
    assert engine.scheduler.num_preemptions
    assert any(sequence.num_reused for sequence in sequences)


def test_a_spoken_span_in_a_cached_prompt_still_sends_its_states(tiny_minicpmo):
    thinker = build_stage(MiniCPMOThinker, tiny_minicpmo, page_size=4)
    lead = "<|im_start|>user\nSay it.<|im_end|>\n<|im_start|>assistant\n<|tts_bos|>"
    prompt = Prompt(text=lead + "These words are read aloud")
    asked = Request("r", SamplingParams(temperature=0, max_tokens=4), prompt, has_consumer=True)
    first, second = (run_stage(thinker, asked) for _ in range(2))
    span_start = len(thinker._family.tokenise(lead))
    assert second[0].num_cached_tokens == span_start // 4 * 4 > first[0].num_cached_tokens
    assert tokens_of(first) == tokens_of(second)
    states = [torch.cat([c.tensors["hidden"] for c in run if c.tensors]) for run in (first, second)]
    assert len(states[0]) >= 26
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_hits_are_reported_and_a_different_picture_is_a_miss(tiny_vlm):
    pictures = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    prompts = [chat("Look at this picture:", media("image", pictures[i]), "What is in it, then?")
               for i in (0, 0, 1)]  # fmt: skip
    outputs = {}
    for on in (None, False):
        options = {"output_modalities": ["text"], "enable_prefix_caching": on}
        with Omni(str(tiny_vlm), executor="inline", **options) as omni:
            sampling = SamplingParams(temperature=0, max_tokens=8)
            outputs[on] = [omni.generate(p, sampling, use_tqdm=False)[0] for p in prompts]
    whole = (len(outputs[None][0].prompt_token_ids) - 1) // 16 * 16
    assert [output.num_cached_tokens for output in outputs[None]] == [0, whole, 16]
    assert [output.num_cached_tokens for output in outputs[False]] == [0, 0, 0]
    tokens = {on: [output.outputs[0].token_ids for output in outputs[on]] for on in outputs}
    assert tokens[None] == tokens[False]
    assert tokens[None][0] != tokens[None][2]


def test_prompts_with_different_salts_share_neither_pages_nor_encodings(tiny_vlm, monkeypatch):
    prepared, real = [], Idefics3.prepare_item
    monkeypatch.setattr(Idefics3, "prepare_item", lambda *a: prepared.append(1) or real(*a))
    prompt = chat("Look at this picture:", media("image", np.zeros((32, 32, 3), np.uint8)))
    hits, sampling = [], SamplingParams(max_tokens=1)
    with Omni(str(tiny_vlm), executor="inline", output_modalities=["text"]) as omni:
        for salt in ("a", "b", None, "a"):
            (output,) = omni.generate(prompt | {"cache_salt": salt}, sampling, use_tqdm=False)
            hits.append(output.num_cached_tokens > 0)
    assert (hits, len(prepared)) == ([False, False, False, True], 3)
