import asyncio
import json

import pytest
from helpers import TOY, request_spans

from omni_runtime import AsyncOmni, InputError, Omni, SamplingParams


def test_a_timeline_shows_all_three_stages_at_work_on_one_request(tiny_vlm, tiny_voice, tmp_path):
    # Short queues, so that the thinker cannot finish before the others begin, however fast it is.
    queues = {"stage_1_max_queued_chunks": 4, "stage_2_max_queued_chunks": 1}
    options = {"voice": tiny_voice, "stage_0_devices": "cpu", "log_dir": tmp_path, **queues}
    words = {"allowed_token_ids": [64, 65, 220, 13], "temperature": 3, "seed": 1, "max_tokens": 200}
    with Omni(tiny_vlm, executor="inline", **options) as omni:
        omni.start_profile()
        text, _ = omni.generate("Hello", SamplingParams(**words))
        timeline = omni.stop_profile()[-1]
    spans = request_spans(timeline)[text.request_id]
    steps = [
        [span for span in spans[f"{stage}[0]"] if span["name"] in ("prefill", "decode", "step")]
        for stage in ("thinker", "talker", "token2wav")
    ]
    starts = [stage[0]["ts"] for stage in steps]
    ends = [stage[-1]["ts"] + stage[-1]["dur"] for stage in steps]
    assert starts == sorted(starts)
    assert max(starts) < min(ends)
    assert [span["name"] for span in steps[0]] == ["prefill"] + ["decode"] * 199


def test_stages_are_chosen_and_no_file_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def profile(omni):
        await omni.start_profile("../run", stages=[1])
        async for _ in omni.generate("traced"):
            pass
        assert await omni.stop_profile(stages=[0]) == []
        return await omni.stop_profile()

    with AsyncOmni(deploy_config=TOY, executor="inline") as omni:
        (trace, timeline), again = asyncio.run(profile(omni)), asyncio.run(profile(omni))
        with pytest.raises(InputError, match=r"no stage 3; the stage ids are \[0, 1, 2\]"):
            asyncio.run(omni.start_profile(stages=[3]))
    assert trace == tmp_path / "profiles" / ".._run_stage1_replica0.json"
    assert json.loads(trace.read_text())["traceEvents"]
    (spans,) = request_spans(timeline).values()
    assert set(spans) == {"caller", "relay[0]"}
    assert len({trace, timeline, *again}) == 4


def test_the_stats_name_the_bottleneck(tmp_path, capsys):
    with Omni(deploy_config=TOY, executor="inline", log_stats=True, log_dir=tmp_path) as omni:
        omni.generate(["a " * 100] * 2, use_tqdm=False)  # Only the writer's steps sleep.
    printed = capsys.readouterr().err
    assert "Bottleneck: writer (steps)" in printed
    assert "relay -> speaker" in printed
    stages, edges = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for name in ("stages.jsonl", "edges.jsonl")
    )
    assert [(row["requests"], row["is_bottleneck"]) for row in stages] == [
        (2, True),
        (2, False),
        (2, False),
    ]
    assert stages[0]["steps"] * stages[0]["mean_batch"] == pytest.approx(200)
    assert {"from": "speaker", "to": "caller"}.items() <= edges[-1].items()
