"""Masks in the engine: a constrained reply is the same whatever happens round it."""

import re
import threading
from collections import deque

import pytest
import torch
from gpu_stand_ins import MetaCard
from tiny_engine import assert_same, drain, engine_for, random_decoder, random_ids, request, run
from tiny_engine import steps as run_steps
from tiny_grammars import END, PADDED_SIZE, TOKENIZER, accepts, grammar_for, grammars, tokens_of
from tokenizers import Tokenizer, decoders, models, normalizers

from omni_runtime import InputError
from omni_runtime.engine.sampling import sampler
from omni_runtime.engine.sampling.grammar import Grammars
from omni_runtime.engine.sampling.json_penalty import JsonPenalty
from omni_runtime.engine.sampling.loop_penalty import LoopPenalty

PATTERN = r"[a-f]{3,9}-(é|😀)[0-9]{4}"
OPTIONS = [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.1, "min_p": 0.5}, {"presence_penalty": 2}]


@pytest.fixture(scope="module")
def decoder():
    return random_decoder(vocab_size=PADDED_SIZE)


def constrained(name, regex=PATTERN, sampling=None, **fields):
    fields |= {"grammar": grammar_for(regex=regex), "eos_token_ids": frozenset([END])}
    return request(name, random_ids(9, len(name)), 30, sampling, **fields)


def traffic():
    for index, options in enumerate(OPTIONS):
        yield constrained("c" * (index + 1), sampling=options | {"seed": index})
        yield request(f"free {index}", random_ids(7, index), 12, options)


def text_of(results):
    return TOKENIZER.decode([result.token_id for result in results if result.token_id is not None])


@pytest.fixture(scope="module")
def expected(decoder):
    """Each by itself."""
    return {s.request_id: run(engine_for(decoder), [s])[s.request_id] for s in traffic()}


def test_replies_match_and_end(expected):
    for results in (results for name, results in expected.items() if name[0] == "c"):
        assert re.fullmatch(PATTERN, text_of(results))
        assert (results[-1].token_id, results[-1].finish_reason) == (END, "stop")


@pytest.mark.parametrize("overlaps", [False, True])
def test_preemption_and_steps_that_run_out_of_memory(decoder, expected, overlaps, monkeypatch):
    engine = engine_for(decoder, pages=16, async_scheduling=overlaps)
    logits, calls = decoder.logits, iter(range(10**6))

    def failing(hidden):
        if next(calls) in (3, 9) and len(hidden) > 1:
            raise MemoryError
        return logits(hidden)

    monkeypatch.setattr(decoder, "logits", failing)
    assert_same(run(engine, traffic()), expected)
    assert engine.scheduler.num_preemptions


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("count", [1, 5, None])
def test_a_replay_goes_on_from_its_forced_tokens(decoder, expected, overlaps, count):
    drawn = [result.token_id for result in expected["cc"]]
    replay = constrained("cc", sampling=OPTIONS[1] | {"seed": 1}, forced_ids=deque(drawn[:count]))
    results = run(engine_for(decoder, async_scheduling=overlaps), [replay])
    assert_same(results, {"cc": expected["cc"]})
    assert replay.grammar.is_whole(drawn[:-1])


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_others_go_on_while_one_mask_is_stuck(decoder, expected, overlaps):
    engine, sequences = engine_for(decoder, async_scheduling=overlaps), list(traffic())
    for sequence in sequences:
        engine.add(sequence)
    results = run_steps(engine, 3, {})
    slow, freed = sequences[0], threading.Event()
    advance = slow.grammar._advance
    slow.grammar._advance = lambda *args: freed.wait() and advance(*args)
    try:
        while len(engine.scheduler.sequences) > 1:
            run_steps(engine, 1, results)
        assert slow.num_sampled <= 4
        assert engine.has_work()
    finally:
        freed.set()
    assert_same(drain(engine, results), expected)


A, B = tokens_of("ab")


@pytest.mark.parametrize(
    ("regex", "sampling", "wanted"),
    [
        ("[ab]", {"logit_bias": {tokens_of("z")[0]: 100, PADDED_SIZE - 1: 100, B: 50}}, "b"),
        ("a{1,9}", {"min_tokens": 4, "logit_bias": {END: 100}}, "aaaa"),
        ("a", {"min_tokens": 4}, "a"),
        ("a{1,5}", {"ignore_eos": True, "logit_bias": {END: 100}}, "aaaaa"),
        ("[ab]c", {"allowed_token_ids": [A], "logit_bias": {B: 100}}, "ac"),
    ],
)
def test_other_sampling_values_give_way_to_the_grammar(decoder, regex, sampling, wanted):
    results = run(engine_for(decoder), [constrained("c", regex, sampling)])["c"]
    assert (text_of(results), results[-1].finish_reason) == (wanted, "stop")


def test_a_ban_holds_where_there_is_another_way(decoder):
    sequence = constrained("c", "[ab]a", {"logit_bias": {A: 100}}, banned_phrases=[[A]])
    assert text_of(run(engine_for(decoder), [sequence])["c"]) == "ba"


def test_a_special_token_that_closes_the_text_may_come_only_at_the_end(decoder):
    closing = TOKENIZER.token_to_id("<image>")
    sampling, fields = {"logit_bias": {closing: 100}}, {"closing_token_ids": frozenset([closing])}
    sequence = constrained("c", "ab+", sampling, **fields)
    run(engine_for(decoder), [sequence])
    assert sequence.sampled_ids == [A, B, closing, END]
    assert sequence.grammar.is_whole(sequence.sampled_ids[:-1])


def test_a_stage_without_grammars_refuses_a_form(decoder):
    sequence = request("r", [1], sampling={"structured_outputs": {"regex": "a"}})
    with pytest.raises(InputError, match="only for the stage that writes the text"):
        engine_for(decoder).add(sequence)


def test_a_grammar_that_fails_ends_its_reply_unfinished_and_is_compiled_anew():
    grammar = grammar_for(regex="a+b?")
    kept = len(grammars()._compiled)
    mask = grammar.follow([A, *tokens_of("z")]).result()
    assert [token for token in range(PADDED_SIZE) if mask.has(token)] == [END]
    assert not grammar.is_whole([A, *tokens_of("z")])
    assert len(grammars()._compiled) == kept - 1
    assert accepts(grammar_for(regex="a+b?"), "ab")


def test_a_card_gets_the_same_mask_with_no_further_wait(monkeypatch):
    sequences = [request("free", [1]), constrained("c"), constrained("cc", "[^a]")]
    logits = torch.randn(3, PADDED_SIZE, generator=torch.Generator().manual_seed(0))
    on_host = logits.clone()
    sampler.forbid(on_host, sequences)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        sampler.forbid(logits, sequences)
    assert torch.equal(logits, on_host)
    assert on_host.isfinite().sum(1).tolist()[:2] == [PADDED_SIZE, 6]

    card = MetaCard(monkeypatch)
    engine = engine_for(random_decoder("meta", torch.bfloat16, vocab_size=PADDED_SIZE))
    engine.add(constrained("c", ".*"))
    for _ in range(3):
        card.waits = 0
        with card:
            assert engine.step()
        assert card.waits == 1


def test_a_sentence_piece_vocabulary_with_more_tokens_than_the_model_draws():
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "<b>", "extra"]
    model = models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    grammar, reply = Grammars(tokenizer, len(names) - 1, {0}).compile('start: "a a²<b>"'), []
    while 0 not in reply:
        reply.append(max(filter(grammar.follow(reply).result().has, range(len(names) - 1))))
    assert tokenizer.decode(reply[:-1]) == "a a²<b>"


def amounts_after(text, prompt="Go on.", has_media=False):
    grammar = grammar_for(json={"properties": {"kind": {}, "name": {}}})
    given = tokens_of(prompt)
    prose = LoopPenalty(1, given, lambda token: TOKENIZER.decode([token]), {END}, has_media)
    penalty = JsonPenalty(1, prose, grammar.vocabulary, given, grammar.lark)
    for token in tokens_of(text):
        penalty.push(token)
    return {TOKENIZER.decode([token]): value for token, value in penalty.amounts().items()}


def test_the_penalty_leads_out_of_what_goes_round():
    assert amounts_after('{"name": "' + "so it goes " * 5)['"'] > 0
    assert amounts_after('["red fox", "red fox')['",'] < 0
    assert amounts_after('[{"name": "red fox"}, {"name": "red fox"}')[","] < 0
    assert amounts_after('{"a": 1, "a": 1')[","] < 0
    assert amounts_after("[1.50000000")["0"] < 0
    assert amounts_after('{"kind": [' * 4)["]"] > 0


def test_the_penalty_leaves_lawful_repeats_alone():
    names = ["Ann", "Bo", "Cy", "Di", "Ed", "Flo"]
    rows = ", ".join(f'{{"kind": "a good friend", "name": "{name}"}}' for name in names)
    assert not amounts_after(f"[{rows}", " ".join(names))
    assert not amounts_after(f"[{rows}", has_media=True)
    assert not amounts_after("[" + '"yes", ' * 6 + '"yes', "Answer these 8 questions.")
    assert not amounts_after('{"name": "' + "so it goes " * 5, "Copy: " + "so it goes " * 6)
    assert not amounts_after("[3.14159265", "It is 3.1415926535.")
