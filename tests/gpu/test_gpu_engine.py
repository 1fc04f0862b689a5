"""The engine's GPU paths against its plain one. On a CPU, stand-ins replace graphs and kernels."""

import logging
import warnings
from collections import deque
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from gpu_stand_ins import (
    DEVICES,
    NO_GPU,
    VARLEN,
    MetaCard,
    Recording,
    capture_with,
    plain_varlen,
    real_varlen,
    turn_on_fast_paths,
)
from tiny_engine import (
    assert_same,
    engine_for,
    random_decoder,
    random_ids,
    random_rows,
    request,
    run,
)

from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.engine.gpu import fast_paths
from omni_runtime.engine.gpu.decode_graphs import DecodeGraphs
from omni_runtime.engine.model.attention import attend_singly
from omni_runtime.engine.sampling.sampler import shape_logits
from omni_runtime.engine.sequence import CrossSpan
from omni_runtime.engine.transfer import upload
from omni_stages.minicpmo.talker.code_sampling import shape_code_logits

# In float32 a CPU runs kernels of our own, which a `Recording` would miss.
EXACT = {"cpu": torch.float64, "cuda": torch.float32}
VARIANTS = {
    "qwen3": {"qk_norm": True},
    "three-axes": {"rope_sections": (2, 3, 3), "qkv_bias": True, "num_kv_heads": 4},
    "cross": {"num_layers": 3, "cross_layers": (1,)},
}


def traffic(config):
    """They end at different steps, and the longest outgrows the first bucket of contexts."""
    sequences = [
        request("long", random_ids(506), 12, hidden_from=500),
        request("media", random_ids(21), 9, embeddings=[(3, random_rows(6))]),
        request("scored", random_ids(7), 5, {"prompt_logprobs": 1, "temperature": 0}),
        request("replayed", [4], 7, forced_ids=deque([5, 6, 7]), hidden_from=0),
        request("added", [9, 8], 16, added_rows=[*random_rows(3)], last_row_repeats=True),
    ]
    if config.rope_sections:
        sequences[1].positions = torch.arange(21)[:, None] // torch.tensor([1, 2, 3])
    if config.cross_layers:
        sequences[2].cross_states = [random_rows(5)]
        sequences[2].cross_spans = [CrossSpan(2, [range(5)])]
    return sequences


def watch_shapes(monkeypatch):
    """For each replay from now on, its requests and its shape."""
    seen, original = [], DecodeGraphs.run

    def watching(graphs, shape, slices, *inputs):
        seen.append((len(slices), *shape))
        return original(graphs, shape, slices, *inputs)

    monkeypatch.setattr(DecodeGraphs, "run", watching)
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "overlaps"), [*((name, False) for name in VARIANTS), ("three-axes", True)]
)
def test_padded_replays_give_the_plain_results(monkeypatch, variant, overlaps, device):
    decoder = random_decoder(device, EXACT[device], **VARIANTS[variant])
    turn_on_fast_paths(monkeypatch)
    if device == "cpu":
        capture_with(monkeypatch, lambda step: Recording(step).replay)
    plain = engine_for(decoder, page_size=16, max_num_seqs=6, enforce_eager=True)
    fast = engine_for(decoder, page_size=16, max_num_seqs=6, async_scheduling=overlaps)
    assert plain.runner.graphs is None
    fast.runner.cache.pages.fill_(torch.nan)
    shapes = watch_shapes(monkeypatch)
    assert_same(run(fast, traffic(decoder.config)), run(plain, traffic(decoder.config)))
    assert {(3, 4, 32), (3, 4, 64), (2, 2, 64), (1, 1, 32)} <= set(shapes)


def test_enforce_eager_reaches_every_stage_that_has_graphs():
    config = load_deploy_config(
        "minicpmo_4_5", {"enforce_eager": True, "stage_1_enforce_eager": False}
    )
    assert [stage.settings["cuda"]["enforce_eager"] for stage in config.stages] == [
        True,
        False,
        True,
    ]


def mean_error(results, exact):
    ours, theirs = (
        torch.cat([r.hidden.float() for name in exact for r in each[name] if r.hidden is not None])
        for each in (results, exact)
    )
    return (ours - theirs).abs().mean()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("page_size", [None, 16], ids=["flash", "sdpa"])
def test_in_bfloat16_the_fast_paths_are_as_close_as_the_plain_one(monkeypatch, page_size, device):
    def hidden_states(engine):
        lengths = {"a": 250, "b": 300, "c": 2}
        sequences = [
            request(name, random_ids(n, n), 10, hidden_from=0) for name, n in lengths.items()
        ]
        for sequence in sequences:
            engine.add(sequence)
        results = {name: [] for name in lengths}
        while engine.has_work():
            for sequence in sequences:  # One at a time, so that each takes a step of its own.
                sequence.forced_ids = deque([len(sequence.token_ids) % 200])
            for result in engine.step():
                results[result.request_id].append(result)
        return results

    settings = {"max_num_batched_tokens": 200, "max_num_seqs": 4}
    decoder = random_decoder(device, torch.bfloat16)
    exact = hidden_states(engine_for(random_decoder(), **settings))
    plain = hidden_states(engine_for(decoder, enforce_eager=True, **settings))
    turn_on_fast_paths(monkeypatch)
    if page_size is None:
        monkeypatch.setattr(VARLEN, plain_varlen() if device == "cpu" else real_varlen())
    engine = engine_for(decoder, page_size=page_size, **settings)
    assert (engine.runner.cache.pages.shape[2], bool(engine.runner.flash_kernel)) == (
        page_size or 256,
        not page_size,
    )
    shapes = watch_shapes(monkeypatch)
    assert mean_error(hidden_states(engine), exact) <= 1.5 * mean_error(plain, exact)
    assert len(shapes) >= 8


def test_a_torch_without_paging_uses_sdpa_and_small_pages(monkeypatch, caplog):
    turn_on_fast_paths(monkeypatch)
    monkeypatch.setattr(VARLEN, lambda query, key, value, cu_q, cu_k, max_q, max_k: 1 / 0)
    engine = engine_for(random_decoder(dtype=torch.bfloat16), page_size=None, max_num_seqs=1)
    assert (engine.runner.flash_kernel, engine.runner.cache.pages.shape[2], caplog.messages) == (
        None,
        16,
        [],
    )
    assert engine.runner.graphs


@pytest.mark.parametrize("fault", ["differs", "NotImplementedError"])
def test_a_faulty_kernel_is_replaced_by_sdpa(monkeypatch, caplog, fault):
    decoder = random_decoder(dtype=torch.bfloat16)
    expected = run(engine_for(decoder, page_size=None), [request("r", random_ids(20))])
    turn_on_fast_paths(monkeypatch)
    # The real one has no kernel for a CPU.
    monkeypatch.setattr(VARLEN, plain_varlen(False) if fault == "differs" else real_varlen())
    engine = engine_for(decoder, page_size=None, enforce_eager=True)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert record.message.startswith("FlashAttention failed") and fault in record.message
    assert_same(run(engine, [request("r", random_ids(20))]), expected)


@pytest.mark.parametrize("fault", ["differs", "ZeroDivisionError"])
def test_a_faulty_graph_is_replaced_by_the_plain_step(monkeypatch, caplog, fault):
    decoder = random_decoder()
    expected = run(engine_for(decoder), [request("r", random_ids(20))])
    turn_on_fast_paths(monkeypatch)
    good = iter(range(3))  # Only the last of four graphs is at fault.
    bad = (lambda: None) if fault == "differs" else (lambda: 1 / 0)
    capture_with(monkeypatch, lambda step: bad if next(good, None) is None else step)
    engine = engine_for(decoder, max_num_seqs=2)
    (message,) = caplog.messages
    assert message.startswith("Decoding by CUDA graphs failed") and fault in message
    assert_same(run(engine, [request("r", random_ids(20))]), expected)


def test_padded_attention_that_ignores_its_mask_is_noticed(monkeypatch, caplog):
    turn_on_fast_paths(monkeypatch)
    unmasked = "omni_runtime.engine.gpu.decode_graphs.attend_singly"
    monkeypatch.setattr(unmasked, lambda queries, pages, _: attend_singly(queries, pages, None))
    assert engine_for(random_decoder(dtype=torch.bfloat16)).runner.graphs is None
    assert "differs" in caplog.text


def test_a_capture_that_raises_is_ended(monkeypatch):
    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    cuda = mock.Mock(CUDAGraph=lambda: graph, device=nullcontext, stream=nullcontext)
    monkeypatch.setattr(torch, "cuda", cuda)
    step = mock.Mock(side_effect=[None, None, None, ZeroDivisionError])
    with pytest.raises(ZeroDivisionError), fast_paths.capturing(torch.device("cuda")) as capture:
        assert capture(step) is graph.replay
        capture(step)
    assert [call[0] for call in graph.method_calls] == ["capture_begin", "capture_end"] * 2


def test_a_spoilt_capture_is_reported_by_its_first_error(caplog):
    graph = mock.Mock(**{"capture_end.side_effect": RuntimeError("a previous error")})
    step = mock.Mock(side_effect=[None, RuntimeError("not permitted when capturing")])
    with mock.patch("torch.cuda.CUDAGraph", lambda: graph):
        path = fast_paths.checked("It", lambda: fast_paths._capture(0, step), torch.device("cpu"))
    assert path is None
    assert caplog.messages[0].endswith("RuntimeError: not permitted when capturing")


@pytest.mark.parametrize("ruined", [False, True])
def test_a_failed_check_stops_the_stage_only_if_it_ruined_the_card(monkeypatch, ruined):
    fault = RuntimeError("CUDA error: an illegal memory access was encountered")
    stream = mock.Mock(**{"synchronize.side_effect": fault if ruined else None})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    stops = pytest.raises(RuntimeError, match=r"It failed .*illegal memory.*enforce_eager")
    with stops if ruined else nullcontext():
        assert fast_paths.checked("It", mock.Mock(side_effect=fault), torch.device("cuda")) is None


def demanding(config):
    """Every sampling option, in a batch that mixes them."""
    sequences = traffic(config)
    options = [
        {"top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2},
        {"top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1},
        {"allowed_token_ids": [1, 2], "logit_bias": {1: 3.0}},
        {"top_k": 5, "top_p": 0.9, "min_tokens": 5, "stop_token_ids": [3]},
    ]
    for sequence, update in zip(sequences, options, strict=False):
        sequence.sampling = sequence.sampling.model_copy(update=update | {"max_tokens": 5})
        sequence.banned_phrases = [[7], [1, 2]]
    return sequences[:4]


@pytest.mark.parametrize(
    ("variant", "page_size", "shaper"),
    [("cross", 16, shape_logits), ("three-axes", None, shape_code_logits)],
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_stays_on_its_device_and_waits_for_it_once(
    monkeypatch, variant, page_size, shaper, overlaps
):
    card = MetaCard(monkeypatch)
    turn_on_fast_paths(monkeypatch)
    if page_size is None:
        real_varlen()
    decoder = random_decoder("meta", torch.bfloat16, context_length=512, **VARIANTS[variant])
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 300}
    engine = engine_for(decoder, page_size=page_size, async_scheduling=overlaps, **limits)
    engine.runner.shaper, shapes, results = shaper, watch_shapes(monkeypatch), []
    for sequence in demanding(decoder.config):
        engine.add(sequence)
    while engine.has_work():
        card.waits, only_launches = 0, overlaps and not engine.runner.num_launched
        with card:
            results += engine.step()
        assert card.waits == (0 if only_launches else 1)
    assert bool(engine.runner.flash_kernel) == (page_size is None)
    assert shapes or variant == "cross"
    assert {r.hidden.device.type for r in results if r.hidden is not None} == {"cpu"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda row: row[[0]],
        lambda row: row.new_tensor([1]),
        lambda row: torch.ones(2).to(row.device),
        lambda row: row.copy_(torch.ones(2)),
        lambda row: row.to("cpu"),
    ],
)
def test_the_meta_card_notices_a_wait(monkeypatch, mistake):
    with MetaCard(monkeypatch):
        row = upload([1.0, 2.0], torch.device("meta"))
        with pytest.raises(AssertionError):
            mistake(row)


@NO_GPU
@pytest.mark.parametrize("shaper", [shape_logits, shape_code_logits])
def test_a_real_card_is_waited_for_once_a_step(shaper):
    decoder = random_decoder("cuda", torch.bfloat16)
    engine, results = engine_for(decoder, page_size=None, max_num_batched_tokens=300), []
    engine.runner.shaper = shaper
    for sequence in demanding(decoder.config):
        engine.add(sequence)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        while engine.has_work():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results += engine.step()
            assert sum("synchronizing" in str(warning.message) for warning in caught) <= 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {r.hidden.is_pinned() for r in results if r.hidden is not None} == {True}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shaper", [shape_logits, shape_code_logits])
def test_a_draw_does_not_depend_on_the_options_of_its_batch_mates(shaper, device):
    decoder = random_decoder(device)
    engine, alone = engine_for(decoder, max_num_seqs=4), {}
    engine.runner.shaper = shaper
    for sequence in demanding(decoder.config):
        alone |= run(engine, [sequence])
    assert_same(run(engine, demanding(decoder.config)), alone)
