"""The public interface, on both hosts."""

import argparse
import asyncio
import copy
import gc
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import TOY, live_counts, wait_until
from toy_stages import Confused, expected_audio

from omni_runtime import (
    AsyncOmni,
    ConfigError,
    EngineDeadError,
    EngineGenerateError,
    InputError,
    Omni,
    SamplingParams,
)


@pytest.fixture(scope="module", params=["inline", "ray"])
def executor(request, shared_ray):
    return request.param


@pytest.fixture(scope="module")
def omni(executor):
    with Omni(deploy_config=TOY, executor=executor) as omni:
        yield omni
        wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])


def inline(cls=Omni, **keywords):
    return cls(deploy_config=TOY, executor="inline", **keywords)


def test_a_text_request_never_touches_the_speech_stages(omni):
    """It comes first, as another test's messages might still be under way."""
    before = omni.status()["stages"][1:]
    stream = omni.stream({"prompt": "forever", "modalities": ["text"]})
    assert {next(stream).final_output_type for _ in range(20)} == {"text"}
    assert omni.status()["stages"][1:] == before
    stream.close()


def test_items_come_in_input_order_with_their_own_audio(omni):
    prompts = ["a long reply of many words " * 5, "hi", "incomprehensibilities galore"]
    items = omni.generate(prompts)
    assert [(item.index, item.final_output_type) for item in items] == [
        (index, kind) for index in range(3) for kind in ("text", "audio")
    ]
    for prompt, text, audio in zip(prompts, items[::2], items[1::2], strict=True):
        assert text.text.split() == prompt.split()
        assert text.request_id == audio.request_id
        assert text.request_id.startswith(f"{text.index}_")
        assert (text.audio, text.prompt, text.outputs[0].finish_reason) == (None, prompt, "stop")
        assert (audio.audio.dtype, audio.sample_rate) == (torch.float32, 24000)
        assert audio.request_output.outputs[0].multimodal_output["audio"] is audio.audio
        assert set(audio.stage_durations) == {f"stage_{i}_gen_ms" for i in range(3)}
        assert audio.metrics["num_tokens_out"] == len(prompt.split())
        np.testing.assert_array_equal(audio.audio, expected_audio(prompt))


def test_a_generator_yields_in_order_of_completion(omni):
    items = omni.generate(["forever", "quick"], py_generator=True)
    assert [next(items).index, next(items).index] == [1, 1]
    items.close()
    wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])


def test_a_stream_joins_to_the_whole_reply(omni):
    deltas = list(omni.stream("one three seventeen"))
    texts = [delta for delta in deltas if delta.final_output_type == "text"]
    assert [(d.text, d.finished) for d in texts] == [
        ("one ", False),
        ("three ", False),
        ("seventeen ", True),
    ]
    audio = torch.cat([delta.audio for delta in deltas if delta.audio is not None])
    np.testing.assert_array_equal(audio, expected_audio("one three seventeen"))


def test_closing_a_stream_aborts_it_in_every_stage(omni):
    stream = omni.stream("forever")
    next(delta for delta in stream if delta.audio is not None)
    wait_until(lambda: live_counts(omni.status()) == [1, 1, 1])
    stream.close()
    wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])


def test_abort_by_id_ends_both_outputs(omni):
    stream = omni.stream("forever")
    omni.abort([next(stream).request_id, "unknown"])
    ends = [(d.final_output_type, d.outputs[0].finish_reason) for d in stream if d.finished]
    assert ends == [("text", "abort"), ("audio", "abort")]


def test_audio_alone(omni):
    (item,) = omni.generate({"prompt": "just sound", "modalities": ["audio"]})
    np.testing.assert_array_equal(item.audio, expected_audio("just sound"))


def test_threads_share_batches(omni):
    def batch_sizes(_):
        stream = omni.stream({"prompt": "forever", "modalities": ["text"]})
        size = next(size for delta in stream if (size := delta.outputs[0].token_ids[0]) >= 6)
        everyone_saw_it.wait()
        stream.close()
        return size

    wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])
    everyone_saw_it = threading.Barrier(6, timeout=60)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(batch_sizes, range(6))) == [6] * 6


def test_more_prompts_than_fit_in_flight(omni):
    prompts = [f"{'x' * (1 + index % 20)} {index}" for index in range(200)]
    items = omni.generate(iter(prompts), use_tqdm=False)
    assert [item.text.strip() for item in items[::2]] == prompts
    for prompt, item in zip(prompts, items[1::2], strict=True):
        np.testing.assert_array_equal(item.audio, expected_audio(prompt))


def test_prompts_are_not_mutated_and_none_give_none(omni):
    prompt = {"prompt": "same dict", "modalities": ["text"], "mm_processor_kwargs": {"a": 1}}
    original = copy.deepcopy(prompt)
    assert len({item.request_id for item in omni.generate([prompt] * 3)}) == 3
    assert prompt == original
    assert omni.generate([]) == []


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ({"promt": "x"}, InputError, "prompt 1: unknown key 'promt'; did you mean 'prompt'"),
        ("stereo", EngineGenerateError, r"prompt 1: .*must be 1-D, not of shape \(1, 6000\)"),
        ("exit", EngineGenerateError, "prompt 1: .*SystemExit: a library gave up"),
        ("refuse", InputError, "prompt 1: the writer refuses"),
        (
            {"prompt": "x", "multi_modal_data": {"image": b"junk"}},
            InputError,
            "prompt 1: image 0: it is not an image",
        ),
        ("break-relay forever", EngineGenerateError, "prompt 1: stage 'relay' .* the relay broke"),
    ],
)
def test_a_bad_prompt_fails_alone(omni, bad, kind, message):
    with pytest.raises(kind, match=message):
        omni.generate(["forever", bad])
    first, _, failed, last, _ = omni.generate(["good", bad, "fine"], on_error="return")
    assert (first.text, last.text, first.error) == ("good ", "fine ", None)
    assert (failed.index, failed.error_type) == (1, kind.__name__)
    assert failed.error.startswith("prompt 1: ")
    wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])


def test_a_stage_survives_a_broken_step(omni):
    with pytest.raises(EngineGenerateError, match=r"stage 'writer' failed: .* the step broke"):
        list(omni.stream("fine break-step"))
    assert omni.generate("again")[0].text == "again "
    assert omni.is_running


def test_a_stage_that_finishes_early_stops_the_one_that_feeds_it(omni):
    (item,) = omni.generate({"prompt": "enough forever", "modalities": ["audio"]})
    assert item.outputs[0].finish_reason == "length"
    wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])


def test_a_stage_that_always_raises_fails_its_requests_and_does_not_spin():
    with inline(stage_0_class="toy_stages:Confused") as omni:
        with pytest.raises(EngineGenerateError, match="a typo"):
            omni.generate("hello")
        omni.generate({"prompt": "again"}, on_error="return")
    assert Confused.calls < 10


def test_status_and_abort_are_answered_during_a_step(omni, tmp_path):
    stream = omni.stream(f"first block:{tmp_path / 'go'} last")
    request_id = next(stream).request_id
    assert live_counts(omni.status())[0] == 1
    omni.abort(request_id)
    assert [delta.outputs[0].finish_reason for delta in stream][-1] == "abort"
    (tmp_path / "go").touch()


def test_later_stages_derive_their_seed_from_the_first(omni):
    def speaker_seed(*params):
        return omni.generate("word", list(params))[1].outputs[0].token_ids[0]

    assert speaker_seed(SamplingParams(seed=1)) == speaker_seed(SamplingParams(seed=1))
    assert speaker_seed(SamplingParams(seed=1)) != speaker_seed(SamplingParams(seed=2))
    assert speaker_seed() != speaker_seed()
    greedy = SamplingParams(temperature=0)
    assert speaker_seed(greedy) == speaker_seed(greedy)
    assert speaker_seed(greedy, None, SamplingParams(seed=7)) == 7
    for random in (
        [SamplingParams(temperature=0, seed=-1)],
        [greedy, None, SamplingParams(seed=-1)],
    ):
        assert speaker_seed(*random) != speaker_seed(*random)
    with pytest.raises(InputError, match="4 entries for 3 stage"):
        speaker_seed(*[greedy] * 4)


def test_async_tasks_share_batches_and_cancelling_aborts(executor):
    async def main():
        async with AsyncOmni(deploy_config=TOY, executor=executor) as omni:

            async def until_batch_of(size):
                async for delta in omni.generate("forever"):
                    if delta.outputs[0].token_ids == [size]:
                        shared.set()

            shared = asyncio.Event()
            tasks = [asyncio.create_task(until_batch_of(4)) for _ in range(4)]
            await shared.wait()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            while live_counts(await omni.status()) != [0, 0, 0]:
                await asyncio.sleep(0.02)

            async for delta in omni.generate("forever", request_id="mine"):
                await omni.abort("mine")
                assert delta.request_id == "mine"
            assert delta.outputs[0].finish_reason == "abort"
            again = omni.generate("id reused", request_id="mine", output_modalities=["text"])
            assert [delta.text async for delta in again] == ["id ", "reused "]
            with pytest.raises(InputError, match="refuses"):
                await anext(omni.generate("refuse"))
            await omni.check_health()

    asyncio.run(asyncio.wait_for(main(), 120))


def test_an_inline_stage_is_not_replaced_so_a_cuda_error_reaches_the_caller():
    with inline() as omni, pytest.raises(EngineGenerateError, match="illegal memory access"):
        omni.generate("bad-card")


def test_a_failed_start_shows_its_cause():
    with pytest.raises(EngineDeadError, match=r"stage 'relay' did not start: .*no weights"):
        inline(stage_1_load_error="no weights")


@pytest.mark.parametrize("limit", ["stage_init_timeout", "init_timeout"])
def test_start_up_time_limits_hold(limit, tmp_path):
    with pytest.raises(EngineDeadError, match=f"relay.* did not start within {limit}"):
        inline(stage_1_loading_until=tmp_path / "go", **{limit: 0.3})
    (tmp_path / "go").touch()


def test_a_slow_download_does_not_count_against_them(executor, tmp_path, monkeypatch):
    """The caller's clock runs only during the download, so the rest may take any time."""
    mark = tmp_path / "downloading"

    def monotonic():
        return min(1.5, time.time() - mark.stat().st_mtime) if mark.exists() else 0

    monkeypatch.setattr("omni_runtime.hosts.base.time", SimpleNamespace(monotonic=monotonic))
    options = {"stage_init_timeout": 0.5, "download_seconds": 1.5, "download_mark": mark}
    with Omni(deploy_config=TOY, executor=executor, output_modalities=["text"], **options) as omni:
        assert omni.is_running
    assert mark.exists()


def test_output_modalities_start_only_what_they_need():
    with inline(output_modalities=["text"], stage_2_load_error="never loaded") as omni:
        assert omni.num_stages == 1
        assert [item.final_output_type for item in omni.generate("hi")] == ["text"]
        with pytest.raises(
            InputError, match="asks for audio, but this engine was started for text"
        ):
            omni.generate({"prompt": "hi", "modalities": ["audio"]})


def test_without_async_chunk_a_stage_waits_for_the_whole_input():
    with inline(async_chunk=False) as omni:
        kinds = [delta.final_output_type for delta in omni.stream("a b c d e f g h")]
    assert kinds[:7] == ["text"] * 7
    assert kinds.count("audio") == 8


def test_close_ends_streams_and_can_be_repeated():
    omni = inline()
    stream = omni.stream("forever")
    next(stream)
    omni.close()
    omni.shutdown()
    assert (omni.is_running, omni.errored) == (False, False)
    for call in (lambda: list(stream), lambda: omni.generate("x"), omni.status, omni.check_health):
        with pytest.raises(EngineDeadError, match="closed"):
            call()


def test_garbage_collection_stops_the_stages():
    before = set(threading.enumerate())
    omni = inline()
    started = set(threading.enumerate()) - before
    del omni
    gc.collect()
    assert len(started) == 4
    wait_until(lambda: not any(thread.is_alive() for thread in started))


def test_keywords_of_vllm_omni_are_accepted_and_misspelt_ones_are_not():
    args = argparse.Namespace(dtype="auto", batch_timeout=5, query_type="text", log_stats=False)
    keywords = {"trust_remote_code": True, "worker_backend": "multi_process", "max_model_len": None}
    with Omni.from_cli_args(args, deploy_config=TOY, executor="inline", **keywords) as omni:
        assert [stage.name for stage in omni.stage_configs] == ["writer", "relay", "speaker"]
        assert len(omni.default_sampling_params_list) == 3
    with pytest.raises(ConfigError, match="'init_timout'; did you mean 'init_timeout'"):
        inline(init_timout=3)
    with pytest.raises(ConfigError, match="init_timeout must be a number of seconds"):
        inline(init_timeout="3")
    with pytest.raises(ConfigError, match=r"output_modalities: .*did you mean 'text'"):
        inline(output_modalities=["txt"])


def test_save_and_the_stats_log(tmp_path):
    with inline(log_stats=True, log_dir=tmp_path / "logs") as omni:
        text, audio = omni.generate("naïve words")
    assert text.save(tmp_path / "new" / "a.txt").read_text(encoding="utf-8") == "naïve words "
    samples, rate = soundfile.read(audio.save(tmp_path / "a.wav"))
    assert rate == 24000
    np.testing.assert_allclose(samples, expected_audio("naïve words"), atol=1 / 2**15)
    with pytest.raises(ValueError, match="names no audio format"):
        audio.save(tmp_path / "a.txt")
    record = json.loads((tmp_path / "logs" / "requests.jsonl").read_text())
    assert (record["request_id"], record["num_tokens_out"]) == (text.request_id, 2)
    assert record["audio_duration_s"] == len(samples) / 24000
