"""`omni-runtime transcribe`, and jobs whose rows have sound."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from client_calls import clip, picture
from helpers import TOY
from job_runs import contents, records, write_rows
from subtitle_reader import cues
from toy_ears import Ears
from toy_stages import Speaker

from omni_runtime.cli import main

TEXT, CUES = "Second 0. Second 1.", [(0, 0.9, "Second 0."), (1, 1.9, "Second 1.")]
PARROT = "--set stage_0_class=server_stages:Parrot"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the exit status, and what was printed."""
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    for name, length in {"a.wav": 32_000, "deep/a.wav": 900, "b.c.wav": 900}.items():
        Path("in", name).write_bytes(clip(length))
    toy = ["--deploy-config", str(TOY), "--executor", "inline"]

    def run(flags, command="transcribe"):
        deaf = ["--set", "stage_0_class=toy_ears:DeafWriter"]
        return main([command, *toy, *deaf, *shlex.split(flags)]), *capsys.readouterr()

    return run


@pytest.fixture
def options_as_words(monkeypatch):
    monkeypatch.setattr(
        Ears, "recognise", lambda _, __, p: [f"{p.language} {p.hint} {p.translate}"]
    )


def test_it_prints_one_format_and_starts_no_speech_stage(run, monkeypatch):
    monkeypatch.setattr(Speaker, "__init__", None)
    assert run("in/a.wav")[:2] == (0, "Second 0.\nSecond 1.\n")
    assert cues(run("in/a.wav -f srt")[1]) == cues(run("in/a.wav -f vtt")[1]) == CUES
    assert json.loads(run("in/a.wav -f json")[1])["text"] == TEXT
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_the_options_reach_the_stage(run, options_as_words):
    assert run("in/a.wav --language de --prompt Zoë --translate")[1] == "de Zoë True\n"


def test_a_terminal_gets_a_bar_of_seconds(run, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True)
    _, printed, bar = run("in/a.wav")
    assert "| 1/2 s" in bar and "|" not in printed


def test_files_are_named_after_their_recordings_and_a_bad_one_stops_no_other(run):
    Path("bad.wav").write_text("junk")
    status, printed, errors = run("bad.wav in/a.wav in/b.c.wav -f text,srt -o out")
    assert status == 1 and "error: bad.wav: " in errors and "in/a.wav <==\nSecond 0." in printed
    files = contents(Path("out"))
    assert sorted(files) == ["a.srt", "a.txt", "b.c.srt", "b.c.txt"]
    assert (cues(files["a.srt"]), files["a.txt"].decode()) == (CUES, TEXT)


def test_what_is_in_the_way_shows_before_the_stages_start(run):
    Path("a.vtt").write_text("mine")
    for flags, problem in [
        ("in/a.wav -o a.vtt", "--overwrite"),
        ("in/a.wav -o . -f vtt", "--overwrite"),
        ("in/a.wav in/deep/a.wav -o out --overwrite", "two recordings"),
        ("in/a.wav gone.wav", "no file 'gone.wav'"),
    ]:
        status, _, errors = run(flags)
        assert status == 1 and problem in errors and "Starting" not in errors
    assert Path("a.vtt").read_text() == "mine"
    assert run("in/a.wav -o a.vtt --overwrite")[0] == 0
    assert cues(Path("a.vtt").read_bytes()) == CUES


@pytest.mark.parametrize(
    "flags",
    [
        *("", "in", "in/a.wav --input in", "--input in --overwrite", "in/a.wav -f doc"),
        *("in/a.wav -f srt,vtt", "in/a.wav in/b.c.wav -f srt", "in/a.wav -f vtt -o a.srt"),
    ],
)
def test_wrong_usage(run, flags):
    with pytest.raises(SystemExit, match="2"):
        run(flags)


def test_a_model_that_hears_by_itself_gives_text_but_no_times(run):
    assert run(f"in/a.wav {PARROT}")[:2] == (0, "32000 None \n")
    status, printed, errors = run(f"in/a.wav -f srt {PARROT}")
    assert (status, printed) == (1, "") and "gives no times" in errors


def test_a_folder_is_a_job_that_resumes_and_keeps_the_users_files(run):
    Path("in/a.png").write_bytes(picture())
    flags, out = "--input in -o out -f srt,json", Path("out")
    assert run(flags)[0] == 0
    first, *others = records(out)
    assert [other["id"] for other in others] == ["b.c.wav", "deep/a.wav"]
    assert (first["text"], first["language"], first["duration"]) == (TEXT, "en", 2)
    assert [(each["start"], each["end"], each["text"]) for each in first["segments"]] == CUES
    files = contents(out)
    assert cues(files[first["srt_file"]]) == CUES
    assert len(json.loads(files[first["json_file"]])["words"]) == 4

    assert "0 row(s) done, 3 done before" in run("--input in -o out -f json,text,srt")[2]
    (out / "a.wav.srt").unlink()
    assert "1 row(s) done, 2 done before" in run(flags)[2]
    assert contents(out)["a.wav.srt"] == files["a.wav.srt"]
    assert "--redo-changed" in run(f"{flags} --translate")[2]
    (out / "a.wav.vtt").write_text("mine")
    assert "would overwrite" in run("--input in -o out -f vtt --redo-changed")[2]
    (out / "a.wav.vtt").unlink()
    assert run("--input in -o out -f vtt --redo-changed")[0] == 0
    assert {Path(name).suffix for name in contents(out)} == {".txt", ".vtt", ".jsonl"}


def test_a_list_of_recordings_takes_the_flags_unless_a_row_has_its_own(run, options_as_words):
    rows = ['"a.wav"', {"transcribe": "a.wav", "language": "fr"}, {"speak": "Hi"}]
    write_rows(Path("in/list.jsonl"), rows)
    assert run("--input in/list.jsonl --language de --prompt Zoë")[0] == 1
    results = [result["error"] or result["text"] for result in records(Path("output"))]
    assert results == ["de Zoë False", "fr Zoë False", "it has no 'transcribe'"]


def test_rows_of_any_job_get_times_and_what_was_heard(run, options_as_words):
    rows = [
        {"transcribe": "a.wav", "prompt": "Zoë", "translate": True, "timestamps": True},
        {"transcribe": "a.wav", "formats": "vtt"},
        {"transcribe": "a.wav"},
        {"audio": "a.wav", "text": "Well?"},
        {"text": "Hi", "formats": ["srt"]},
        {"transcribe": "a.wav", "formats": [{}]},
    ]
    write_rows(Path("in/rows.jsonl"), rows)
    assert run("--input in/rows.jsonl", "generate")[0] == 1
    timed, subtitled, plain, reply, *bad = records(Path("output"))
    assert [segment["text"] for segment in timed["segments"]] == ["None Zoë True"]
    assert cues(Path("output", subtitled["vtt_file"]).read_bytes()) == [(0, 0.9, plain["text"])]
    assert "segments" not in plain and reply["heard"] == [plain["text"]]
    assert "only with 'transcribe'" in bad[0]["error"] and "unknown format" in bad[1]["error"]
