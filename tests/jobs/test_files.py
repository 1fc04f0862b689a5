"""A job changes no file that it did not write, however it is run, killed and run again."""

import errno
import hashlib
import io
import os
import random
import shutil
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import ROOT, TOY
from job_runs import contents, records, write_rows
from PIL import Image

from omni_runtime import Omni
from omni_runtime.cli import flags, main

OLD_MARKER = ".omni-runtime-partial"
IDS = ["a", "A", "b", "c/d"]
NAMES = ["a.txt", "a.wav", "A.txt", "b.txt", "b.wav", "notes.txt", "set-aside/a.txt"]


@contextmanager
def states_of(folder):
    """What a kill would leave: the files before each operation on one, and in mid-write."""
    states, is_looking = [], False

    def look():
        nonlocal is_looking
        if not is_looking:
            is_looking = True
            state = contents(folder), (folder / OLD_MARKER).is_dir()
            states.extend([state] * (states[-1:] != [state]))
            is_looking = False

    def watched(operation):
        return lambda *args, **options: (look(), operation(*args, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "rename", "replace", "unlink", "mkdir", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(io, "open", watched(io.open))
        yield states
    look()
    for (before, marked), (after, _) in list(pairwise(states)):
        for name, content in after.items():
            old = before.get(name, b"")
            is_written_in_place = name in before or name.startswith(".")
            if is_written_in_place and content != old and content.startswith(old):
                for end in ((len(old) + len(content)) // 2, len(content) - 1):
                    states.append((before | {name: content[:end]}, marked))


def restore(folder, files, is_marked):
    shutil.rmtree(folder)
    (folder / (OLD_MARKER * is_marked)).mkdir(parents=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture
def one_engine(seen, monkeypatch):
    with Omni(deploy_config=TOY, executor="inline") as omni:
        monkeypatch.setattr("omni_runtime.cli.job.start_engine", lambda _: nullcontext(omni))
        monkeypatch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.mark.parametrize("seed", range(8))
def test_no_runs_kills_and_reruns_change_a_users_file(one_engine, tmp_path, capsys, seed):
    rng, out = random.Random(seed), tmp_path / "out"
    out.mkdir()
    rows, mine = {row_id: {"id": row_id, "text": "x"} for row_id in IDS}, {}
    meets_old_jobs = seed % 4 == 0

    def run(*flags):
        source = write_rows(tmp_path / "r.jsonl", rows.values())
        return main(["generate", f"--input={source}", f"-o={out}", "--max-in-flight=1", *flags])

    def check(files):
        for content, name in mine.items():
            places = [place for place in files if files[place] == content]
            assert places == [name] or (meets_old_jobs and places[0].startswith("set-aside/"))

    for step in range(14):
        for row_id in rng.sample(IDS, rng.choice([0, 1, 2])):
            outputs = rng.choice([["text"], ["audio"], None])
            text = rng.choice(["x", "y", "break-relay"])
            rows[row_id] = {"id": row_id, "text": text, "modalities": outputs}
        rows = dict(rng.sample(list(rows.items()), rng.choice([len(rows), 3])))
        there = [
            name for name in contents(out) if name.endswith((".txt", ".wav")) and name[0] != "."
        ]
        path = out / rng.choice(NAMES + there)
        action = rng.choice(["write", "edit", "delete", "take mine away", "nothing"])
        if action in ("write", "edit"):
            old = path.read_bytes() if action == "edit" and path.exists() else b""
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(old + f"mine {step}".encode())
            mine[path.read_bytes()] = None
        elif action == "delete":
            path.unlink(missing_ok=True)
        elif action == "take mine away":
            for name in mine.values():
                (out / name).unlink()
        if meets_old_jobs and rng.random() < 0.3:
            (out / OLD_MARKER).mkdir(exist_ok=True)
        mine = {content: name for name, content in contents(out).items() if content in mine}

        capsys.readouterr()
        with states_of(out) as states:
            status = run(*["--redo-changed"] * (rng.random() < 0.8))
        for files, _ in states:
            check(files)
        if "would overwrite" in (printed := capsys.readouterr().err):
            assert any(f"overwrite {out / name}," in printed for name in mine.values())
        for record in records(out) if status == 0 else ():
            if record["id"] in rows and "text" in record:
                stored = (out / record["text_file"]).read_bytes()
                assert stored in mine or stored.decode() == f"{rows[record['id']]['text']} "
        if rng.random() < 0.7:
            restore(out, *rng.choice(states))
        mine = {content: name for name, content in contents(out).items() if content in mine}

    for name in mine.values():
        (out / name).unlink()
    rows = {row_id: {"id": row_id, "text": f"end{n}"} for n, row_id in enumerate(IDS)}
    assert run("--redo-changed") == 0
    results = records(out)
    assert sorted(IDS) == [result["id"] for result in results]
    for result in results:
        assert (out / result["text_file"]).read_text() == f"end{IDS.index(result['id'])} "
    named = {result[key] for result in results for key in ("text_file", "audio_file")}
    assert {path.name for path in out.iterdir()} - {"set-aside"} == named | {"results.jsonl"}


def test_a_job_that_is_killed_anywhere_ends_the_same(job, one_engine, tmp_path):
    out, source = tmp_path / "out", write_rows(tmp_path / "p.txt", ["old"])
    job(source)
    with states_of(out) as states:
        job(write_rows(source, ["new", "more"]), "--redo-changed", "--max-in-flight", 1)
    whole = contents(out)
    assert len(states) > 30
    for state in states:
        restore(out, *state)
        assert job(source, "--redo-changed", "--max-in-flight", 1)[0] == 0
        files = contents(out)
        assert {name: files[name] for name in files if "set-aside" not in name} == whole


def test_an_edited_result_is_the_users(job, tmp_path, capsys):
    _, first = job(write_rows(tmp_path / "p.txt", "a"))
    (tmp_path / "out/000001.wav").write_bytes(b"my own recording")
    before = contents(tmp_path / "out")
    assert job(tmp_path / "p.txt") == (0, first)
    assert job(write_rows(tmp_path / "p.txt", "b"), "--redo-changed") == (1, first)
    assert "000001.wav, which has changed since the job wrote it" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before
    assert job(tmp_path / "p.txt", "--redo-changed", "--modalities", "text")[0] == 0
    after = contents(tmp_path / "out")
    assert (after["000001.txt"], after["000001.wav"]) == (b"b ", b"my own recording")


def test_files_that_change_while_the_job_runs_are_kept(job, tmp_path, monkeypatch):
    def start_engine(args, start=flags.start_engine):
        for name in ("000001.txt", "000002.wav"):
            (tmp_path / "out" / name).write_text("mine")
        return start(args)

    job(write_rows(tmp_path / "p.txt", "a"))
    monkeypatch.setattr("omni_runtime.cli.job.start_engine", start_engine)
    status, results = job(write_rows(tmp_path / "p.txt", "xyz"), "--redo-changed")
    assert (status, ["overwrite" in str(r["error"]) for r in results]) == (1, [True, True, False])
    files = contents(tmp_path / "out")
    assert (files["000001.txt"], files["000002.wav"]) == (b"mine", b"mine")


def test_links_and_a_jobs_own_input_stay_where_they_are(job, tmp_path, capsys):
    (tmp_path / "out" / OLD_MARKER).mkdir(parents=True)
    assert job(write_rows(tmp_path / "out/000001.txt", "a")) == (1, [])
    assert "which it reads" in capsys.readouterr().err
    (tmp_path / "out/q.txt").symlink_to(tmp_path / "not there")
    assert job(write_rows(tmp_path / "r.jsonl", [{"id": "q", "text": "a"}])) == (1, [])
    assert (tmp_path / "out/q.txt").is_symlink()
    assert contents(tmp_path / "out") == {"000001.txt": b"a\n"}


def test_a_result_that_cannot_be_made_again_is_not_lost(job, tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 255\nrgb")
    job(source := write_rows(tmp_path / "r.jsonl", [{"id": "a", "image": "a.ppm"}]))
    (tmp_path / "a.ppm").unlink()
    assert job(source)[0] == 0
    (tmp_path / "out/a.wav").unlink()
    write_rows(tmp_path / "out/set-aside/a.txt", ["earlier"])
    assert job(source)[0] == 1
    aside = contents(tmp_path / "out/set-aside")
    assert aside == {"a.txt": b"earlier\n", "a (2).txt": b"[image] "}


def test_a_folder_without_locks_is_used(job, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    assert job(write_rows(tmp_path / "p.txt", "a"))[0] == 0
    assert sorted(contents(tmp_path / "out")) == ["000001.txt", "000001.wav", "results.jsonl"]


@pytest.fixture
def released_job(seen, tmp_path, monkeypatch):
    """The folder of a job of release 0.1.0 that was killed before it wrote the line of "last".

    That release wrote the results. The sound files are stand-ins.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copy(TOY, "toy.yaml")
    Path("a.ppm").write_bytes(b"P6 256 256 255\n" + bytes(range(256)) * 768)
    rows = [
        {"id": "a/b", "text": "Café?", "image": "a.ppm", "metadata": [1]},
        '"Hello"',
        {"id": "bad", "text": "x", "image": "late.ppm"},
        {"id": "last", "text": "Bye", "sampling_params": {"top_k": 3}},
    ]
    write_rows(Path("r.jsonl"), rows)
    Path("out", OLD_MARKER).mkdir(parents=True)
    shutil.copy(ROOT / "tests/jobs/results_0_1_0.jsonl", "out/results.jsonl")
    for stem, text in {"a_b-c14cddc033": "[image] Café? ", "000002": "Hello ", "last": "?"}.items():
        Path(f"out/{stem}.txt").write_bytes(text.encode())
        Path(f"out/{stem}.wav").write_bytes(b"sound")
    shutil.copy("a.ppm", "late.ppm")
    command = "generate --input r.jsonl -o out --deploy-config toy.yaml --executor inline"
    return lambda *flags: main([*command.split(), "--voice", "anna", *flags])


def test_a_released_jobs_folder_resumes_with_nothing_redone(released_job, seen):
    before = contents(Path("out"))
    done = b"".join(before.pop("results.jsonl").splitlines(keepends=True)[:2])
    for _ in range(2):
        assert released_job("--seed", "7", "--dtype", "float32") == 0
        after = contents(Path("out"))
        assert len(seen) == 2 and after["results.jsonl"].startswith(done)
        for name, content in before.items():
            assert after[f"set-aside/{name}" if "last" in name else name] == content
    assert after["last.txt"] == b"Bye " and not Path("out", OLD_MARKER).exists()


def test_a_released_jobs_animation_is_not_redone_as_a_video(released_job, seen):
    Path("in").mkdir()
    Image.new("L", (2, 2)).save("in/a.png", append_images=[Image.new("L", (2, 2), 99)])
    ends = 2 * (data := Path("in/a.png").read_bytes()) + b"%d" % len(data)
    fingerprint = f"b2505c5eb1f6a94d-{hashlib.sha256(ends).hexdigest()[:16]}"
    record = {"version": 1, "id": "a.png", "error": None, "fingerprint": fingerprint}
    write_rows(Path("out/results.jsonl"), [record])
    command = "generate Hi --input in --deploy-config toy.yaml --executor inline --modalities text"
    assert main([*command.split(), "-o", "out"]) == 0 and not seen
    assert main([*command.split(), "-o", "new"]) == 0 and list(seen[0].prompt.media) == ["video"]


def test_a_released_jobs_results_go_stale_by_its_rule(released_job, capsys):
    assert released_job("--seed", "8") == 1
    photo = Path("a.ppm").read_bytes()
    Path("a.ppm").write_bytes(photo[:-1] + b"?")
    assert released_job("--seed", "7") == 1
    assert capsys.readouterr().err.count("has a result for the id 'a/b'") == 2
    Path("out/a_b-c14cddc033.txt").write_text("corrected")
    assert released_job("--seed", "7", "--redo-changed") == 1
    Path("out/a_b-c14cddc033.txt").unlink()
    assert released_job("--seed", "7", "--redo-changed") == 0
    assert Path("out/set-aside/a_b-c14cddc033.wav").read_bytes() == b"sound"
