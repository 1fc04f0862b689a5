"""`omni-runtime generate --input`: batch jobs."""

import hashlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from helpers import TOY, wait_until
from job_runs import records, write_rows
from media_files import muxed, picture, saved, sound_file, sweep
from PIL import Image
from toy_stages import call_word, expected_audio

from omni_runtime import EngineDeadError, Omni, SamplingParams
from omni_runtime.cli import main
from omni_runtime.jobs.folder import OutputFolder
from omni_runtime.jobs.rows import file_rows

PHOTO = Image.fromarray(picture())


def test_a_text_file(job, tmp_path):
    status, (first, second) = job(write_rows(tmp_path / "p.txt", ["one two", "", " three "]))
    assert status == 0
    assert first == {
        "version": 1,
        "id": "000001",
        "source": "line 1",
        "error": None,
        "fingerprint": first["fingerprint"],
        "text": "one two ",
        "finish_reason": "stop",
        "stop_reason": None,
        "text_file": "000001.txt",
        "text_sha256": hashlib.sha256(b"one two ").hexdigest(),
        "audio_seconds": 0.25,
        "audio_finish_reason": "stop",
        "audio_stop_reason": None,
        "audio_file": "000001.wav",
        "audio_sha256": hashlib.sha256((tmp_path / "out/000001.wav").read_bytes()).hexdigest(),
    }
    assert (second["id"], second["source"]) == ("000002", "line 3")
    assert (tmp_path / "out/000002.txt").read_text() == "three "
    samples, _ = soundfile.read(tmp_path / "out/000001.wav")
    np.testing.assert_allclose(samples, expected_audio("one two"), atol=1e-4)
    assert len(list((tmp_path / "out").iterdir())) == 5


def test_a_result_keeps_its_calls_and_reasoning(job, seen, tmp_path):
    row = {"text": f"think:hm wait {call_word('f', a=1)}", "tools": [{"name": "f"}]}
    status, (result,) = job(write_rows(tmp_path / "rows.jsonl", [row]))
    (call,) = result["tool_calls"]
    assert (status, seen[0].prompt.tools.allowed) == (0, ["f"])
    assert (result["text"], result["reasoning"], call["name"]) == ("wait ", "hm ", "f")
    assert (call["arguments"], result["finish_reason"]) == ('{"a":1}', "tool_calls")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "fine\ncafé\n".encode("cp1252"), "line 2: it is not UTF-8"),
        ("p.txt", b"fine\nand a NUL\0\n", "line 2: it holds a NUL"),
        ("p.txt", "fine\n".encode("utf-16-be"), "UTF-16 without a byte order mark"),
        ("p.txt", "Привет".encode("utf-16-le"), "line 1: it is not UTF-8"),
        ("p.txt", "fine\ncut".encode("utf-16")[:-1], "cut off or damaged"),
        ("p.txt", b"\n\n", "holds no prompts"),
        ("p.json", b'[\n{"text": "a"}\n]', "one JSON document"),
        ("p.csv", b"id,prompt\n", "is a table"),
    ],
)
def test_an_unreadable_file_fails_before_any_work(
    job, seen, tmp_path, capsys, name, content, message
):
    (tmp_path / name).write_bytes(content)
    assert job(tmp_path / name) == (1, [])
    assert message in capsys.readouterr().err
    assert not seen


def test_json_lines_with_paths_relative_to_the_file(job, seen, tmp_path):
    (tmp_path / "in/pics").mkdir(parents=True)
    PHOTO.save(tmp_path / "in/pics/a.png")
    (tmp_path / "in/me.wav").write_bytes(sound_file(sweep(8000), 8000))
    part = {"type": "image_url", "image_url": {"url": "pics/a.png"}}
    rows = [
        {"id": "a", "text": "What?", "image": ["pics/a.png", "pics\\a.png"], "metadata": [1]},
        {"id": "b", "messages": [{"role": "user", "content": [part]}], "voice": "me.wav"},
        {"id": "c", "prompt": "<image>", "multi_modal_data": {"image": "pics/a.png"}},
        {
            "id": "d",
            "prompt": "plain",
            "voice": "name",
            "sampling_params": {"top_k": 3, "seed": None},
        },
        {"id": 5, "prompt": "Hear", "audio": "me.wav", "modalities": ["text"]},
    ]
    flags = ["--max-in-flight", 1, "--top-k", 9, "--seed", 4]
    status, results = job(write_rows(tmp_path / "in/r.jsonl", rows), *flags)
    assert status == 0
    texts = ["[audio] Hear ", "[image] [image] What? ", "[image] ", "<image> ", "plain "]
    assert [result["text"] for result in results] == texts
    assert "audio_file" not in results[0] and results[1]["metadata"] == [1]
    for request in seen[:3]:
        assert all(np.array_equal(image, PHOTO) for image in request.prompt.media["image"])
    assert [request.voice for request in seen] == [
        None,
        str(tmp_path / "in/me.wav"),
        None,
        "name",
        None,
    ]
    assert [request.prompt.bare for request in seen] == [False, False, False, True, False]
    assert [(r.sampling.top_k, r.sampling.seed) for r in seen[2:4]] == [(9, 4), (3, 4)]


def test_bad_rows_fail_alone_and_are_tried_again(job, seen, tmp_path, capsys):
    bad = {
        '{"text": "a",}': "not valid JSON",
        '{"text": "a", "text": "b"}': "duplicate key 'text'",
        "7": "must be a JSON object",
        '{"id": [], "text": "a"}': "'id' must be",
        '{"id": "good", "text": "again"}': "its id 'good' is that of line 1 too",
        '{"promt": "a"}': "did you mean 'prompt'",
        '{"text": "a", "messages": []}': "do not go with 'messages'",
        '{"text": 5}': "must be a string",
        '{"text": "\\ud800"}': "not valid Unicode",
        '{"text": "a", "sampling_params": {"top_p": 2}}': "top_p",
        '{"text": "a", "sampling_params": {"self": 1}}': "self",
        '{"text": "a", "image": "file://[x"}': "cannot open",
        '{"id": "x"}': "it has no 'text'",
        '{"text": "break-relay"}': "the relay broke",
        '{"text": "a", "image": "late.png"}': "image 0: cannot open",
    }
    source = write_rows(tmp_path / "r.jsonl", [{"id": "good", "text": "fine"}, *bad])
    status, results = job(source)
    errors, printed = {r["source"]: r["error"] for r in results}, capsys.readouterr().err
    assert (status, errors.pop("line 1"), len(errors)) == (1, None, len(bad))
    for number, cause in enumerate(bad.values(), 2):
        assert cause in errors[f"line {number}"]
        assert f"line {number}: {errors[f'line {number}']}" in printed

    PHOTO.save(tmp_path / "late.png")
    seen.clear()
    status, results = job(source)
    assert (status, len(results), len(seen)) == (1, 1 + len(bad), 2)
    assert [r["text"] for r in results if r["error"] is None] == ["[image] a ", "fine "]


def test_ids_stay_inside_the_folder_and_apart(job, tmp_path):
    ids = ["../up", str(tmp_path / "abs"), "a/b", "a_b", "A_B", "..", ".partial", "x" * 999]
    ids += ["nul\0", "\ud800", "café", "results", "नमस्ते 1"]
    source = write_rows(
        tmp_path / "out/in.txt", [{"id": i, "text": f"n{n}"} for n, i in enumerate(ids)]
    )
    before = source.read_bytes()
    status, results = job(source)
    assert (status, [result["id"] for result in results]) == (0, sorted(ids))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len({path.name.casefold() for path in (tmp_path / "out").iterdir()}) == 2 * len(ids) + 2
    for result in results:
        assert (
            tmp_path / "out" / result["text_file"]
        ).read_text() == f"n{ids.index(result['id'])} "
    assert source.read_bytes() == before
    assert (tmp_path / "out/नमस्ते 1.txt").exists()


def test_a_users_own_files_are_not_overwritten(job, tmp_path, capsys):
    source = write_rows(tmp_path / "out/r.jsonl", [{"id": "q1", "text": "Hm", "audio": "q1.wav"}])
    (tmp_path / "out/q1.wav").write_bytes(recording := sound_file(sweep(8000), 8000))
    assert job(source) == (1, [])
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "out/q1.wav").read_bytes() == recording


def test_another_photo_of_the_same_name_is_not_taken_as_done(job, tmp_path):
    for day, photo in (("day1", PHOTO), ("day2", PHOTO.rotate(180)), ("copy", PHOTO)):
        (tmp_path / day).mkdir()
        photo.save(tmp_path / day / "IMG_1.png")
    assert [job(tmp_path / day, "Well?")[0] for day in ("day1", "day2", "copy")] == [0, 1, 0]


def test_a_rerun_refreshes_labels_and_loses_nothing_to_a_bad_flag(job, seen, tmp_path):
    job(write_rows(tmp_path / "r.jsonl", [{"id": "a", "text": "x", "metadata": "cat"}]))
    write_rows(tmp_path / "r.jsonl", ["", {"id": "a", "text": "x", "metadata": [float("nan")]}])
    status, (result,) = job(tmp_path / "r.jsonl")
    assert (status, result["source"], result["metadata"], len(seen)) == (0, "line 2", [None], 1)
    assert job(tmp_path / "r.jsonl", "--redo-changed", "--modalities", "txt") == (1, [result])
    assert job(tmp_path / "r.jsonl", "--redo-changed", "--modalities", "text")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.txt", "results.jsonl"]


def test_one_question_over_a_folder(job, tmp_path):
    frames = [picture()] * 3
    files = {
        "a.jpg": saved(PHOTO, "JPEG"),
        "broken.png": saved(PHOTO, "PNG")[:10],
        "moving.gif": saved(PHOTO, "GIF", append_images=[PHOTO.rotate(180)]),
        "sub/a.jpg": muxed("mp4", frames=frames),
        "sub/no name": sound_file(sweep(8000), 8000, "MP3"),
        "notes.txt": b"These are my holiday pictures.\n",
        "drawing.svg": b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"></svg>',
        "half.gif": saved(PHOTO, "GIF", append_images=[PHOTO.rotate(180)])[:-999],
        "earlier/results.jsonl": b'{"fingerprint": ""}\n',
        "earlier/a.jpg.wav": sound_file(sweep(8000), 8000),
        "._a.jpg": b"a resource fork",
    }
    (tmp_path / "sub").mkdir()
    (tmp_path / "earlier").mkdir()
    (tmp_path / "sub/circle").symlink_to(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):  # The second run must not take the first one's sound files for input.
        status, results = job(tmp_path, "Well?")
        assert status == 1
        assert {result["id"]: result.get("text") for result in results} == {
            "a.jpg": "[image] Well? ",
            "broken.png": None,
            "half.gif": None,
            "moving.gif": "[video] Well? ",
            "sub/a.jpg": "[video] Well? ",
            "sub/no name": "[audio] Well? ",
        }


def test_a_rerun_does_only_what_is_missing(job, seen, tmp_path, monkeypatch):
    source = write_rows(tmp_path / "p.txt", "abc")
    _, first = job(source, "--max-in-flight", 1)
    log = tmp_path / "out/results.jsonl"
    log.write_bytes(log.read_bytes()[:-20])  # As if it was killed while it wrote c's line.
    (tmp_path / "out/.omni-runtime-partial").mkdir()
    (tmp_path / "out/000001.wav").unlink()
    seen.clear()
    assert job(source) == (0, first)
    assert len(seen) == 2
    monkeypatch.setattr("omni_runtime.cli.job.start_engine", lambda _: pytest.fail("it started"))
    assert job(source) == (0, first)


def test_results_of_other_requests_are_never_overwritten_unasked(job, tmp_path, capsys):
    _, first = job(write_rows(tmp_path / "p.txt", "ab"))
    assert job(tmp_path / "p.txt", "--seed", 1) == (1, first)
    assert job(write_rows(tmp_path / "p.txt", "aX")) == (1, first)
    assert "p.txt, line 2: " in capsys.readouterr().err
    status, results = job(tmp_path / "p.txt", "--redo-changed")
    assert (status, [result["text"] for result in results]) == (0, ["a ", "X "])


@pytest.mark.parametrize(
    "line", ['{"mine": 1}', "mine", '{"mine":', '{"version":2,"id":1,"fingerprint":1,"error":1}']
)
def test_a_foreign_results_file_is_left_alone(tmp_path, line):
    (log := tmp_path / "results.jsonl").write_text(line)
    assert (
        main(["generate", "--input", str(write_rows(tmp_path / "p", "a")), "-o", str(tmp_path)])
        == 1
    )
    assert log.read_text() == line


def test_two_jobs_cannot_share_a_folder(job, tmp_path, capsys):
    with OutputFolder(tmp_path / "out"):
        assert job(write_rows(tmp_path / "p.txt", "a")) == (1, [])
    assert "another job" in capsys.readouterr().err


def test_rows_are_read_lazily_and_a_dead_engine_stops_the_job(job, tmp_path, monkeypatch):
    read, generate = [], Omni.generate

    def counting(path):
        read.clear()
        return (read.append(row) or row for row in file_rows(path))

    def dying(omni, *args, **options):
        if len(read) > 10:
            raise EngineDeadError("it is gone")
        return generate(omni, *args, **options)

    monkeypatch.setattr("omni_runtime.cli.generate.file_rows", counting)
    monkeypatch.setattr(Omni, "generate", dying)
    status, results = job(write_rows(tmp_path / "p.txt", range(500)), "--max-in-flight", 4)
    assert (status, {result["error"] for result in results}) == (1, {None})
    assert len(results) <= 10 < len(read) <= len(results) + 4


def test_a_rows_text_is_what_the_model_says_to_it(tiny_vlm, tmp_path):
    PHOTO.save(tmp_path / "a.png")
    rows = [{"id": 0, "text": "Row 0"}, {"id": 1, "text": "Row 1", "image": "a.png"}]
    flags = ["--input", str(write_rows(tmp_path / "r.jsonl", rows)), "-o", str(tmp_path)]
    flags += ["--model", str(tiny_vlm), "--executor", "inline", "--modalities", "text"]
    assert main(["generate", *flags, "--max-tokens", "20"]) == 0
    with Omni(tiny_vlm, executor="inline", output_modalities=["text"]) as omni:
        (expected,) = omni.generate("Row 0", SamplingParams(max_tokens=20))
    assert records(tmp_path)[0]["text"] == expected.text
    for result in records(tmp_path):
        assert (tmp_path / f"{result['id']}.txt").read_bytes().decode() == result["text"]


def test_a_killed_job_ends_with_every_row_exactly_once(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    texts = [f"Row {n} " * 5 for n in range(400)]
    texts[300] = f"block:{tmp_path / 'go'} "  # The first run cannot finish.
    rows = [{"id": n, "text": texts[n], "image": "a.png" if n % 2 else None} for n in range(400)]
    flags = ["generate", "--input", str(write_rows(tmp_path / "r.jsonl", rows))]
    flags += ["--deploy-config", str(TOY), "--set", "stage_0_class=server_stages:Parrot"]
    flags += ["--executor", "inline", "--modalities", "text"]
    flags += ["--max-in-flight", "16", "-o", str(tmp_path)]
    log = tmp_path / "results.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "omni_runtime", *flags], cwd=TOY.parent
    ) as process:
        try:
            wait_until(lambda: log.exists() and log.read_bytes().count(b"\n") >= 100, 200)
        finally:
            os.kill(process.pid, signal.SIGKILL)
    kept = log.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 399
    (tmp_path / "go").touch()
    assert main(flags) == 0
    assert log.read_bytes().startswith(kept)
    results = {result["id"]: result for result in records(tmp_path)}
    assert log.read_bytes().count(b"\n") == len(results) == 400
    assert [results[str(n)]["text"] for n in range(400)] == texts
    for name, result in results.items():
        assert (tmp_path / f"{name}.txt").read_bytes().decode() == result["text"]
