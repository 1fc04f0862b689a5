import json
import runpy
import sys

import pytest
import soundfile
import torch
from helpers import ROOT, TOY, chat, media, write_video
from toy_ears import EARS

from omni_runtime import CompletionOutput, Omni, OmniRequestOutput, SamplingParams
from omni_runtime.cli import main
from omni_runtime.cli.bench.command import summarise
from omni_runtime.cli.bench.measure import StreamRecord
from omni_runtime.samples import sample_audio, sample_image, sample_video


@pytest.fixture
def tiny_config(write_yaml, tiny_vlm, tiny_voice):
    stage = {"stage_id": 0, "devices": "cpu", "default_sampling_params": {"max_tokens": 30}}
    keys = {"base_config": "vlm_voice", "model": str(tiny_vlm), "voice": str(tiny_voice)}
    speech = [{"stage_id": stage_id, "process": "speech"} for stage_id in (1, 2)]
    return str(write_yaml(json.dumps(keys | {"stages": [stage, *speech]})))


def written(folder):
    return sorted((path.name[0], path.suffix) for path in folder.iterdir())


def test_check_prints_the_placement(capsys):
    assert main(["check", str(TOY), "--num-gpus", "2", "--set", "stage_0_devices=cpu"]) == 0
    rows = [line.split()[:6] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [
        ["0", "writer", "0", "0", "cpu", "-"],
        ["1", "relay", "0", "1", "cuda:0", "90%"],
        ["2", "speaker", "0", "2", "cuda:1", "90%"],
    ]


def test_check_names_the_hearing_stage(capsys):
    assert main(["check", str(TOY), "--set", "hearing_class=toy_ears:Ears"]) == 0
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["0", "1", "2", "hearing"]


def test_check_reports_an_error_in_one_line(write_yaml, capsys):
    path = write_yaml("base_config: vlm_voice\nvoise: x")
    assert main(["check", str(path)]) == 1
    message = f"omni-runtime: error: {path}: unknown key 'voise'; did you mean 'voice'?\n"
    assert capsys.readouterr().err == message


def test_generate_saves_the_good_prompts_and_reports_the_bad(tiny_config, tmp_path, capsys):
    sample_image().save(tmp_path / "a.png")
    flags = ["--deploy-config", tiny_config, "--executor", "inline", "-o", str(tmp_path / "out")]
    assert (
        main(["generate", "One", "x" * 2000, "Three", "-i", str(tmp_path / "a.png"), *flags]) == 1
    )
    assert written(tmp_path / "out") == [("0", ".txt"), ("0", ".wav"), ("2", ".txt"), ("2", ".wav")]
    assert soundfile.info(next((tmp_path / "out").glob("*.wav"))).samplerate == 24000
    assert "prompt 1: the prompt takes" in capsys.readouterr().err


def test_bench_reports_every_figure(tiny_config, tmp_path, capsys):
    flags = ["--deploy-config", tiny_config, "--executor", "inline", "--json", str(tmp_path / "r")]
    assert main(["bench", "--num-prompts", "3", "--output-tokens", "20", "40", *flags]) == 0
    report = json.loads((tmp_path / "r").read_text())
    assert [request["tokens"] for request in report["requests"]] == [20, 30, 40]
    assert report["tokens_per_s"] == pytest.approx(90 / report["wall_s"])
    assert report["peak_memory_bytes"] > 10**8
    assert "Time to first audio  median" in capsys.readouterr().out


def test_playback_figures():
    def delta(text="", seconds=None):
        audio = {} if seconds is None else {"audio": torch.zeros(int(24000 * seconds))}
        part = CompletionOutput(text=text, token_ids=[1], multimodal_output=audio)
        return OmniRequestOutput("r", 0, "audio" if audio else "text", [part])

    record = StreamRecord()
    for now, piece in [
        (0.1, delta()),
        (0.2, delta("Hi")),
        (0.5, delta(seconds=0)),
        (1.0, delta(seconds=1)),
        (1.5, delta(seconds=1)),
        (3.5, delta(seconds=1)),  # The player ran dry at 3.0.
        (4.4, delta(seconds=1)),
    ]:
        record.add(piece, now)
    report = summarise([record], wall_s=5)
    assert (report["first_text_s"]["median"], report["first_audio_s"]["median"]) == (0.2, 1.0)
    assert report["playback_gaps"] == {"count": 1, "total_s": 0.5, "max_s": 0.5}
    assert (report["real_time_factor"]["max"], report["audio_s_per_s"]) == (1.1, 0.8)


def test_the_example_runs_with_its_flags(shared_ray, tiny_config, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", sample_video(9), fps=3)
    (tmp_path / "prompts.txt").write_text("First?\n\nSecond?\n")
    flags = (
        f"-q use_video -v {video} --num-frames 2 --txt-prompts {tmp_path}/prompts.txt "
        f"--py-generator --output-wav {tmp_path}/out --deploy-config {tiny_config} --dtype float32 "
        "--shm-threshold-bytes 100 --stage-init-timeout 200 --init-timeout 300 --batch-timeout 5 "
        f"--modalities text,audio --log-stats --log-dir {tmp_path}/logs "
        "--enable-profiler --profiler-stages 0 2"
    )
    monkeypatch.setattr(sys, "argv", ["example", *flags.split()])
    runpy.run_path(str(ROOT / "examples" / "offline_inference.py"), run_name="__main__")
    assert written(tmp_path / "out") == [("0", ".txt"), ("0", ".wav"), ("1", ".txt"), ("1", ".wav")]
    assert len((tmp_path / "logs" / "requests.jsonl").read_text().splitlines()) == 2
    traces = sorted(path.stem.split("_", 1)[1] for path in (tmp_path / "logs").glob("*.json"))
    assert traces == ["stage0_replica0", "stage2_replica0", "timeline"]


def test_the_custom_stage_example_works(tiny_vlm, tiny_voice):
    def speech(deploy_config):
        options = {"executor": "inline", "voice": tiny_voice, "stage_0_devices": "cpu"}
        with Omni(tiny_vlm, deploy_config=deploy_config, **EARS, **options) as omni:
            question = chat(media("audio", sample_audio()))
            text, reply = omni.generate(question, SamplingParams(max_tokens=40))
            assert text.heard == ["Second 0. Second 1. Second 2."]
            return reply.audio

    quiet = speech(ROOT / "examples/custom_stage/quiet.yaml")
    assert quiet.any()
    assert torch.equal(2 * quiet, speech("vlm_voice"))
