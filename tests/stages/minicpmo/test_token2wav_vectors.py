"""MiniCPM-o's Token2Wav against what its makers' code computes."""

import numpy as np
import pytest
import torch
from gpu_stand_ins import turn_on_fast_paths
from helpers import build_stage, run_stage, tokens_of
from minicpmo_vectors import SOUNDS, TINY, VECTORS, assert_matches, needs_vectors, tensors_of
from safetensors.torch import load_file

from omni_runtime import SamplingParams
from omni_runtime.media import load_audio
from omni_runtime.stage import Chunk, Request
from omni_stages.minicpmo.token2wav import MiniCPMOToken2Wav
from omni_stages.minicpmo.token2wav.networks.solver import Solver
from omni_stages.minicpmo.token2wav.networks.solver_graphs import SolverGraphs
from omni_stages.minicpmo.token2wav.noise import Noise
from omni_stages.minicpmo.token2wav.voice import features

pytestmark = [needs_vectors, pytest.mark.parametrize("name", SOUNDS)]


@pytest.fixture(params=["cpu", "cuda"])
def build(request, monkeypatch):
    """Builds the stage, with the noise that the vectors were made with."""
    noise, device = load_file(VECTORS / "token2wav/noise.safetensors"), request.param
    flow, source = noise["flow_noise"].T, noise["hift_noise"]
    monkeypatch.setattr(Noise, "for_flow", lambda _, frames: flow[:frames].to(device))
    monkeypatch.setattr(Noise, "for_source", lambda _, n: source[torch.arange(n) % 4999].to(device))
    return lambda **settings: build_stage(MiniCPMOToken2Wav, TINY, device, **settings)


def speak(stage, case, monkeypatch):
    """The chunks, and for each solver call its `mu`, its cache's length before, and its mel."""
    request = Request("r", SamplingParams(seed=0), voice=str(TINY / case["voice"]))
    stage.prepare(request)
    calls = []

    def recording(original):
        def call(solver, solves, *shape):
            (solve,) = solves
            offset = len(solve.state.order) if solve.state else 0
            mels = original(solver, solves, *shape)
            calls.append((solve.mu.T, offset, mels[0].T))
            return mels

        return call

    for owner in (Solver, SolverGraphs):
        monkeypatch.setattr(owner, "__call__", recording(owner.__call__))
    incoming = [Chunk("r", token_ids=case["tokens"], finish_reason="stop")]
    chunks = run_stage(stage, request, incoming)
    assert tokens_of(chunks) == case["tokens"]
    return chunks, calls


def test_the_voice_prompt(build, name):
    case, expected = SOUNDS[name], tensors_of(SOUNDS[name])
    clip = load_audio(TINY / case["voice"])
    narrow = features.resampled(clip, 16000)
    assert_matches(features.tokenizer_mel(narrow), expected["tokenizer_mel"], "tokenizer_mel")
    assert_matches(features.speaker_filterbank(narrow), expected["speaker_fbank"], "speaker_fbank")
    prompt = build().networks.analyser(clip)
    assert prompt.codes == case["prompt_tokens"]
    assert_matches(prompt.speaker, expected["speaker_embedding"], "speaker_embedding")
    assert_matches(prompt.mel.T, expected["prompt_mel"], "prompt_mel")


def test_the_vocoder_from_the_stored_mel(build, name):
    hift, expected = build().networks.hift, tensors_of(SOUNDS[name])
    noise = Noise(0, "cpu").for_source(len(expected["source"]))[None]
    mel, source = (expected[key][None].to(noise.device) for key in ("mel", "source"))
    assert_matches(hift.pitch(mel)[0], expected["f0"], "f0")
    assert_matches(hift.source(hift.pitch(mel), noise)[0], expected["source"], "source")
    assert_matches(hift.decode(mel, source)[0], expected["waveform"], "waveform_from_stored_source")


def test_a_whole_utterance(build, name, monkeypatch):
    case, expected = SOUNDS[name], tensors_of(SOUNDS[name])
    (chunk,), ((mu, _, mel),) = speak(build(whole_utterance=True), case, monkeypatch)
    assert_matches(mu, expected["mu"], "mu")
    assert_matches(mel[:, 2 * len(case["prompt_tokens"]) :], expected["mel"], "mel")
    assert_matches(chunk.audio, expected["waveform"], "waveform")


@pytest.mark.parametrize("padded", [False, True])
def test_a_stream(build, name, monkeypatch, padded):
    turn_on_fast_paths(monkeypatch)
    case, expected = SOUNDS[name], tensors_of(SOUNDS[name])
    stage = build(enforce_eager=not padded, max_num_seqs=1, max_voice_seconds=8)
    assert bool(stage.networks.flow.graphs) == padded
    chunks, calls = speak(stage, case, monkeypatch)
    steps = zip(case["stream_calls"], chunks, calls, strict=True)
    for index, (theirs, chunk, (mu, offset, mel)) in enumerate(steps):
        assert (chunk.last, offset) == (theirs["last"], theirs["noise_offset"])
        assert chunk.audio.dtype == np.float32
        for kind, ours in (("mu", mu), ("mel", mel), ("waveform", chunk.audio)):
            assert_matches(ours, expected[f"stream.{index}.{kind}"], kind)
