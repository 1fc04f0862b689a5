"""The engine against transformers, on tiny random decoders."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import TEXT_SIZES, randomise

from omni_runtime import ConfigError, InputError, SamplingParams
from omni_runtime.engine.engine import Engine
from omni_runtime.engine.loading.checkpoint import Checkpoint
from omni_runtime.engine.model.decoder import Decoder
from omni_runtime.engine.sequence import Sequence
from omni_runtime.engine.settings import EngineSettings
from omni_runtime.hub import Repository
from omni_stages.families.text_config import decoder_config

CPU = torch.device("cpu")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def make_config(family, **options):
    return transformers.AutoConfig.for_model(family, vocab_size=200, **TEXT_SIZES, **options)


def load(folder, config, dtype=torch.float32, device=CPU):
    head = None if config.tie_word_embeddings else "lm_head.weight"
    return Decoder(
        decoder_config(config), Checkpoint(Repository(str(folder))), dtype, device, head=head
    )


def build(folder, family, options):
    model = randomise(transformers.AutoModelForCausalLM.from_config(make_config(family, **options)))
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    return model.requires_grad_(False), load(folder, model.config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def llama(folder):
    return build(folder, "llama", {})


def make_engine(decoder, pages=None, **settings):
    config = decoder.config
    page_bytes = 4 * config.num_layers * 2 * config.num_kv_heads * config.head_dim * 4
    budget = pages and pages * page_bytes
    return Engine(decoder, EngineSettings(page_size=4, kv_cache_memory_bytes=budget, **settings))


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


def run(engine, sequences):
    results = {sequence.request_id: [] for sequence in sequences}
    for sequence in sequences:
        engine.add(sequence)
    while engine.has_work():
        for result in engine.step():
            results[result.request_id].append(result)
    assert engine.scheduler.num_free_pages == engine.scheduler.num_pages
    return results


def reference(model, prompt, count, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
    )
    return output[0, len(prompt) :].tolist()


def greedy(name, prompt, count, **options):
    return Sequence(name, SamplingParams(temperature=0, max_tokens=count, **options), list(prompt))


@pytest.mark.parametrize("variant", VARIANTS)
def test_ragged_chunked_preempted_batches_equal_transformers(tmp_path, variant):
    model, decoder = build(tmp_path, *VARIANTS[variant])
    work = [(random_ids(length, length), 20 + length % 17) for length in (1, 2, 7, 33, 64, 260)]
    expected = [reference(model, prompt, count) for prompt, count in work]
    for pages, budget in ((None, 2048), (None, 19), (100, 64)):
        engine = make_engine(decoder, pages, max_num_batched_tokens=budget)
        sequences = [greedy(str(i), prompt, count) for i, (prompt, count) in enumerate(work)]
        run(engine, sequences)
        assert [sequence.sampled_ids for sequence in sequences] == expected
        assert (engine.scheduler.num_preemptions > 0) == (pages is not None)


def test_embeddings_in_and_hidden_states_out_once_each(llama):
    model, decoder = llama
    rows = torch.randn(9, 64)
    sequences = [greedy(name, random_ids(20), 16) for name in "abc"]
    sequences[2].embeddings, sequences[2].hidden_from = [(6, rows)], 3
    engine = make_engine(decoder, pages=20, max_num_batched_tokens=8)
    results = run(engine, sequences)
    assert engine.scheduler.num_preemptions
    embeds = model.model.embed_tokens(torch.tensor([sequences[2].token_ids[:-1]]))
    embeds[0, 6:15] = rows
    hidden = torch.cat([result.hidden for result in results["c"] if result.hidden is not None])
    torch.testing.assert_close(
        hidden, model.model(inputs_embeds=embeds)[0][0, 3:], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("empty_last_piece", [False, True])
def test_a_prompt_in_pieces_waits_without_holding_up_the_batch(llama, empty_last_piece):
    model, decoder = llama
    engine, prompt = make_engine(decoder), random_ids(15)
    starved, other = greedy("starved", [], 8), greedy("other", [5], 6)
    starved.prompt_complete = False
    engine.add(starved)
    engine.add(other)
    for piece in (prompt[:4], prompt[4:5], prompt[5:]):
        rows = model.model.embed_tokens(torch.tensor(piece))
        last = piece == prompt[5:] and not empty_last_piece
        engine.extend("starved", [0] * len(piece), rows, last=last)
        while engine.has_work():
            engine.step()
        assert other.num_sampled == 6
        assert starved.num_sampled == (8 if last else 0)
    if empty_last_piece:
        engine.extend("starved", [], last=True)
        while engine.has_work():
            engine.step()
    assert starved.sampled_ids == reference(model, prompt, 8)


def test_a_seeded_reply_does_not_depend_on_its_batch(llama):
    def sampled(name, seed):
        params = SamplingParams(seed=seed, max_tokens=30, top_p=0.95, frequency_penalty=0.5)
        return Sequence(name, params, random_ids(9))

    alone, crowd = sampled("alone", 3), [sampled(str(seed), seed) for seed in range(4)]
    run(make_engine(llama[1]), [alone])
    engine = make_engine(llama[1], pages=16, max_num_batched_tokens=7)
    run(engine, crowd)
    assert engine.scheduler.num_preemptions
    assert [sequence.sampled_ids == alone.sampled_ids for sequence in crowd] == [False] * 3 + [True]


def test_penalty_minimum_and_stop_token_equal_transformers(llama):
    model, decoder = llama
    prompt = random_ids(12)
    eos = reference(model, prompt, 3, repetition_penalty=1.3)[-1]
    for minimum in (0, 10):
        sequence = greedy("r", prompt, 25, repetition_penalty=1.3, min_tokens=minimum)
        sequence.eos_token_ids = frozenset([eos])
        results = run(make_engine(decoder), [sequence])
        options = {"repetition_penalty": 1.3, "eos_token_id": eos, "min_new_tokens": minimum}
        assert sequence.sampled_ids == reference(model, prompt, 25, **options)
        assert results["r"][-1].finish_reason == (
            "stop" if eos in sequence.sampled_ids else "length"
        )
    ignoring = greedy("r", prompt, 25, repetition_penalty=1.3, ignore_eos=True)
    ignoring.eos_token_ids = frozenset([eos])
    run(make_engine(decoder), [ignoring])
    assert ignoring.sampled_ids == reference(model, prompt, 25, repetition_penalty=1.3)


def test_logprobs_are_the_models_own(llama):
    model, decoder = llama
    params = SamplingParams(seed=1, temperature=2, max_tokens=6, logprobs=3, prompt_logprobs=0)
    sequence = Sequence("r", params, random_ids(11))
    results = run(make_engine(decoder, max_num_batched_tokens=4), [sequence])["r"]
    entries = [entry for result in results for entry in result.prompt_logprobs]
    entries += [result.logprobs for result in results if result.logprobs]
    scores = model(torch.tensor([sequence.token_ids[:-1]])).logits[0].log_softmax(1)
    for position, (token, entry) in enumerate(zip(sequence.token_ids[1:], entries, strict=True)):
        ranking = scores[position].argsort(descending=True).tolist()
        assert set(entry) == {token, *ranking[: 3 if position >= 10 else 0]}
        for other, found in entry.items():
            assert found.logprob == pytest.approx(float(scores[position, other]), abs=1e-4)
            assert found.rank == ranking.index(other) + 1


def test_a_request_full_of_nan_harms_no_other(llama):
    model, decoder = llama
    engine, poisoned = make_engine(decoder), greedy("poisoned", random_ids(30), 5)
    poisoned.embeddings = [(0, torch.full((30, 64), torch.nan))]
    beside, after = greedy("beside", [3, 4], 9), greedy("after", [3, 4], 9)
    run(engine, [poisoned, beside])
    run(engine, [after])
    assert beside.sampled_ids == after.sampled_ids == reference(model, [3, 4], 9)


def test_the_context_bounds_prompt_and_reply(llama):
    assert make_engine(llama[1], max_model_len=10**6).max_model_len == 1024
    engine = make_engine(llama[1], pages=3)
    sequence = greedy("r", random_ids(9), 100)
    assert run(engine, [sequence])["r"][-1].finish_reason == "length"
    assert sequence.num_sampled == 3
    for bad, message in [
        (greedy("r", random_ids(12), 1), "takes 12 tokens.* context of 12"),
        (greedy("r", [], 1), "empty"),
        (greedy("r", [200], 1), "the prompt holds 200, outside the vocabulary"),
        (greedy("r", [1], 1, logit_bias={999: 1}), "logit_bias holds 999"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.add(bad)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_dtypes_and_devices_are_as_close_as_transformers_own(llama, folder, dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    model, _ = llama
    sequence = Sequence("r", SamplingParams(seed=0, max_tokens=12), random_ids(20), hidden_from=0)
    decoder = load(folder, model.config, dtype, torch.device(device))
    results = run(make_engine(decoder, max_num_batched_tokens=8), [sequence])["r"]
    ids = torch.tensor([sequence.token_ids[:-1]])
    exact = model.model(ids)[0][0]
    theirs = transformers.AutoModel.from_pretrained(folder, dtype=dtype)(ids)[0][0].detach()
    ours = torch.cat([result.hidden for result in results]).cpu()
    assert (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean() + 1e-5


def test_a_missing_or_misshapen_tensor_is_named(llama, folder, tmp_path):
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: torch.zeros(2, 3)}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=rf"'{name}' .* has shape \[2, 3\].*\[96, 64\]"):
        load(tmp_path, llama[0].config)
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=f"no tensor '{name}'"):
        load(tmp_path, llama[0].config)


def test_auto_dtype_is_float32_on_a_cpu_where_it_fits(tmp_path, monkeypatch):
    save_file({"w": torch.zeros(1000, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(Repository(str(tmp_path)))
    assert checkpoint.choose_dtype("auto", CPU, 1000) == torch.float32
    assert checkpoint.choose_dtype("auto", torch.device("cuda"), 1000) == torch.bfloat16
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 3000}))
    assert checkpoint.choose_dtype("auto", CPU, 1000) == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, "sliding"),
        ("gemma", {}, "gemma"),
    ],
)
def test_a_feature_that_the_decoder_lacks_is_an_error(family, options, message):
    with pytest.raises(ConfigError, match=message):
        decoder_config(make_config(family, **options))
