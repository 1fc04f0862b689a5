"""`omni-runtime generate` says when a reply was cut short, and loses none."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import TOY
from job_runs import write_rows
from toy_stages import Writer

from omni_runtime import OmniRequestOutput
from omni_runtime.cli import main

PROMPTS = ["whole reply", "too long", "it loops", "speech is enough"]


@pytest.fixture(autouse=True)
def endings(monkeypatch):
    def step(writer, step=Writer.step):
        cut = {"long ": None, "loops ": "repetition"}
        return [
            replace(chunk, finish_reason="length", stop_reason=cut[chunk.text])
            if chunk.text in cut
            else chunk
            for chunk in step(writer)
        ]

    monkeypatch.setattr(Writer, "step", step)


@pytest.fixture
def generate(seen, tmp_path):
    toy = ["--deploy-config", str(TOY), "--executor", "inline", "-o", str(tmp_path)]
    return lambda *arguments: main(["generate", *arguments, *toy])


def warnings_in(printed):
    return sorted(
        line.partition("warning: ")[2] for line in printed.split("\n") if "warning" in line
    )


def test_each_cut_reply_gets_its_cause_and_remedy_once(generate, capsys):
    assert generate(*PROMPTS) == 0
    too_long, looped, speech = warnings_in(capsys.readouterr().err)
    assert too_long.startswith("prompt 1: the reply was cut") and "--max-tokens" in too_long
    assert looped.startswith("prompt 2: the reply began to repeat") and "--temperature" in looped
    assert speech.startswith("prompt 3: the speech ends before the text")
    assert generate(*PROMPTS[:2], "--modalities", "audio") == 0
    (alone,) = warnings_in(capsys.readouterr().err)
    assert alone.startswith("prompt 1: the speech was cut")


def test_a_job_records_and_counts_them_and_does_not_redo_them(job, seen, tmp_path, capsys):
    source = write_rows(tmp_path / "p.txt", [*PROMPTS, "also long"])
    for _ in range(2):
        status, results = job(source)
        assert (status, len(seen)) == (0, 5)
        assert [
            (r["finish_reason"], r["stop_reason"], r["audio_finish_reason"]) for r in results
        ] == [
            ("stop", None, "stop"),
            ("length", None, "length"),
            ("length", "repetition", "length"),
            ("stop", None, "length"),
            ("length", None, "length"),
        ]
        printed = capsys.readouterr().err
        assert "4 of those done were cut short" in printed
        assert warnings_in(printed)[2].startswith("in 2 row(s), the reply was cut")


def test_a_second_run_overwrites_nothing(generate, tmp_path):
    assert (generate("one"), generate("two")) == (0, 0)
    assert sorted(path.read_text() for path in tmp_path.glob("*.txt")) == ["one ", "two "]


def test_on_a_full_disk_the_reply_is_printed_and_no_half_is_left(
    generate, tmp_path, monkeypatch, capsys
):
    def save(_item, path):
        Path(path).write_text("who")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(OmniRequestOutput, "save", save)
    assert generate("whole reply") == 1
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("whole reply\n", [])
