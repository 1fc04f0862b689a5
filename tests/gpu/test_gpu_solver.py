"""The flow solver's graphs against the solver. On a CPU, a recording replaces each graph."""

import pytest
import torch
from gpu_stand_ins import DEVICES, MetaCard, Recording, capture_with

from omni_runtime.engine.loading.weights import RandomWeights
from omni_stages.minicpmo.token2wav.files import FlowConfig
from omni_stages.minicpmo.token2wav.networks.flow import Flow, FlowCall, count_slots
from omni_stages.minicpmo.token2wav.networks.layers import Reader
from omni_stages.minicpmo.token2wav.networks.solver_graphs import SolverGraphs
from omni_stages.minicpmo.token2wav.voice.voice_prompt import VoicePrompt

CONFIG = FlowConfig(
    input_size=16,
    encoder={"output_size": 16, "linear_units": 8, "num_blocks": 1, "num_up_blocks": 1}
    | {"attention_heads": 2},
    decoder={"estimator": {"hidden_size": 32, "depth": 2, "num_heads": 2, "head_dim": 16}},
)
# Each stream's voice in codes, and the codes of its calls, of which the last ends it.
STREAMS = [(10, [28, 28, 28, 28, 27]), (70, [28, 28, 3]), (30, [28, 9]), (5, [28, 28]), (8, [4])]


def flow_on(device, max_bytes=None, max_streams=6, max_prompt_frames=200):
    flow = Flow(Reader(RandomWeights(), torch.device(device)), CONFIG, 2)
    if max_bytes:
        flow.capture(max_streams, 25, max_prompt_frames, max_bytes)
    return flow


def noise(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(device)


def calls_by_round(flow, device, streams=STREAMS):
    rounds = [[] for _ in streams[0][1]]
    for size, counts in streams:
        speaker, mel = noise(192, device=device), noise(2 * size, 80, device=device)
        slots = count_slots(len(mel), 25)
        state = flow.fork(flow.prime(VoicePrompt(list(range(size)), speaker, mel), mel), slots)
        for index, count in enumerate(counts):
            codes, last = list(range(size + index, size + index + count)), index == len(counts) - 1
            rounds[index].append(FlowCall(state, codes, last, noise(slots, 80, device=device)))
    return rounds


def mels_of(flow, device):
    return [flow.advance(calls) for calls in calls_by_round(flow, device)]


def watch_shapes(monkeypatch):
    seen, original = [], SolverGraphs.__call__

    def watching(graphs, solves, shape):
        seen.append((len(solves), *shape))
        return original(graphs, solves, shape)

    monkeypatch.setattr(SolverGraphs, "__call__", watching)
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("max_bytes", "expected"),
    [
        (10**9, [(5, 6, 256), (4, 4, 256), (2, 2, 512), (1, 1, 256), (1, 1, 256)]),
        (4 * 256 * 512, [(1, 1, 256), (1, 1, 256)]),
    ],
)
def test_padded_replays_give_the_solvers_mels(monkeypatch, device, max_bytes, expected):
    if device == "cpu":
        capture_with(monkeypatch, lambda step: Recording(step).replay)
    flow = flow_on(device, max_bytes)
    shapes = watch_shapes(monkeypatch)
    ours, theirs = mels_of(flow, device), mels_of(flow_on(device), device)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert shapes == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_full_of_nan_harms_no_later_one(device):
    flow = flow_on(device, 10**9, 1)
    (poisoned,), *_ = calls_by_round(flow, device, STREAMS[1:2])
    with torch.inference_mode():
        poisoned.state.solver.cache.fill_(torch.nan)
    assert flow.advance([poisoned])[0].isnan().all()
    assert flow.advance(calls_by_round(flow, device, STREAMS[4:])[0])[0].isfinite().all()


def test_a_faulty_graph_is_replaced_by_the_solver(monkeypatch, caplog):
    capture_with(monkeypatch, lambda step: lambda: None)
    assert flow_on("cpu", 10**9, 1).graphs is None
    assert "Solving the flow by CUDA graphs failed its check" in caplog.text


def test_a_staging_buffer_too_small_for_any_graph_is_reported(caplog):
    assert flow_on("cpu", 1000).graphs is None
    assert "no stream fits a staging buffer of 1000 bytes" in caplog.text


def test_the_flow_stays_on_its_device_and_never_waits_for_it(monkeypatch):
    card = MetaCard(monkeypatch)
    flow = flow_on("meta", 10**9, 1, 20)
    rounds, shapes = calls_by_round(flow, "meta", STREAMS[:1]), watch_shapes(monkeypatch)
    with card:
        mels = [flow.advance(calls)[0] for calls in rounds[:3]]  # The third is trimmed.
    assert [(mel.is_meta, len(mel)) for mel in mels] == [(True, 50)] * 3
    assert (len(shapes), card.waits) == (3, 0)
