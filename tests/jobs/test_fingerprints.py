"""A stored result is stale exactly when something of the user's that decides it has changed."""

import hashlib
import shlex
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from client_calls import clip
from helpers import TOY
from job_runs import records, write_rows

import omni_deploy_configs
from omni_runtime import EngineDeadError, Omni
from omni_runtime.cli import main
from omni_runtime.deploy import layers
from omni_runtime.jobs import contents

PICTURE = b"P6 512 512 255\n" + bytes(range(256)) * 3072
DEPLOY = "base_config: ./parent.yaml\nstages: [{stage_id: 1, speed: 2}]\n"
PARENT = "base_config: vlm_voice\nmodel: ./model\nvoice: ./a.onnx\nmax_model_len: 99\n"
ROW = '{"text": "Hi", "image": "a.ppm", "voice": "me.wav"}\n'
FILES = {
    "deploy.yaml": DEPLOY,
    "parent.yaml": PARENT,
    "r.jsonl": ROW,
    **dict.fromkeys(["a.ppm", "b.ppm", "me.wav", "a.onnx", "model/model.safetensors"], PICTURE),
    "a.onnx.json": "{}",
}
IN_THE_MIDDLE = PICTURE[:400_000] + b"?" + PICTURE[400_001:]


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def is_stale(seen, tmp_path, monkeypatch, capsys):
    """Runs a job with these flags. Whatever they say, the toy pipeline answers."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(
        "omni_runtime.cli.job.start_engine", lambda _: Omni(deploy_config=TOY, executor="inline")
    )
    write_files(FILES)

    def run(flags=""):
        status = main(["generate", "--input", "r.jsonl", "-o", "out", *shlex.split(flags)])
        assert status == ("--redo-changed to replace" in capsys.readouterr().err)
        assert len(seen) == 1
        return bool(status)

    return run


OWN = "--deploy-config deploy.yaml -i b.ppm "
STALE = [
    "--dtype bfloat16",
    "--set quantization=int8",
    "--revision v2",
    "--set stage_1_speed=1",
    "--set stage_2_speed=2",
    "--set 'stage_0_default_sampling_params={top_k: 3}'",
    "--set 'media_io_kwargs={video: {num_frames: 2}}'",
    "--set output_modalities=[text]",
    "--set a_custom_stages_key=1",
    "--model some/other",
    "--temperature 0",
    "--use-audio-in-video",
    {"deploy.yaml": DEPLOY.replace("2", "3")},
    {"deploy.yaml": DEPLOY + "max_model_len: null"},
    {"deploy.yaml": DEPLOY + "platforms: {cpu: {stages: [{stage_id: 0, dtype: half}]}}"},
    {"parent.yaml": PARENT.replace("99", "98")},
    {"parent.yaml": PARENT.replace("vlm_voice", "minicpmo_4_5_low_latency")},
    {"r.jsonl": ROW.replace("Hi", "Ho")},
    {"a.onnx.json": '{"speaker": 1}'},
    *({f"model/{name}": "?"} for name in ("spk_dict.pt", "merges.txt", "tokenizer.model")),
    *({f"model/en/en_US/amy/low/en_US-amy-low.{end}": "?"} for end in ("onnx", "onnx.json")),
    *({name: IN_THE_MIDDLE} for name in FILES if FILES[name] is PICTURE),
]
FRESH = [
    "--set max_num_seqs=2 --set stage_0_max_num_batched_tokens=9 --max-in-flight 1",
    "--set stage_0_devices=cpu --set stage_1_num_replicas=2 --executor inline",
    "--set hearing_quantization=none",  # The row has no sound.
    "--set request_timeout=9 --init-timeout 9 --log-stats",
    "--set 'media_io_kwargs={image: {max_bytes: 9}}'",
    "--set stage_1_speed=2.0 --set max_model_len=99 --model model/",
    {"deploy.yaml": "# Fast\r\nstages:\n- speed: 2.0\n  stage_id: 1\nbase_config: parent.yaml"},
    {"deploy.yaml": PARENT + DEPLOY.partition("\n")[2]},
    {"parent.yaml": PARENT + "stages: [{stage_id: 1, speed: 3}, {stage_id: 2, process: p}]"},
    {"parent.yaml": PARENT.replace("a.onnx", "b.onnx"), "b.onnx": PICTURE, "b.onnx.json": "{}"},
    {"r.jsonl": ROW.replace("{", '{ "timeout": 5, "audio": null,')},
    {"a.ppm": PICTURE, "model/optimizer.pt": "?", "model/README.md": "?"},
]


@pytest.mark.parametrize("change", STALE + FRESH, ids=lambda change: str(change)[:70])
def test_what_makes_a_result_stale(is_stale, change):
    assert not is_stale(OWN)
    if isinstance(change, dict):
        write_files(change)
    assert is_stale(OWN + (change if isinstance(change, str) else "")) == (change in STALE)


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("", "--deploy-config vlm_voice", False),
        ("", "--deploy-config qwen2_5_omni", True),
        ("--dtype float16", "--set dtype=float16", False),
        ("--model a/b", "--model a/b --deploy-config minicpmo_4_5_2gpu", False),
        ("--deploy-config minicpmo_4_5", "--deploy-config minicpmo_4_5_talker_replicas", False),
        ("--deploy-config minicpmo_4_5", "--deploy-config minicpmo_4_5_24gb", True),
    ],
)
def test_two_ways_to_choose_a_pipeline(is_stale, first, then, expected):
    assert (is_stale(first), is_stale(then)) == (False, expected)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("--set hearing={} --set hearing_num_replicas=2 --set hearing_devices=cpu", False),
        ("--set hearing_quantization=none", True),
        ("--set hearing_model=./model", True),
        ("--deploy-config ears.yaml", True),
    ],
)
def test_the_hearing_section_counts_for_a_row_with_sound(is_stale, then, expected):
    ears = "base_config: vlm_voice\nplatforms: {cpu: {hearing: {asr_language: de}}}"
    write_files({"r.jsonl": '{"audio": "a.wav"}', "a.wav": clip(900), "ears.yaml": ears})
    assert (is_stale(), is_stale(then)) == (False, expected)


def test_the_order_of_settings_counts_where_it_decides(is_stale):
    write_files({"deploy.yaml": DEPLOY, "parent.yaml": PARENT + "speed: 3"})
    assert not is_stale(OWN)
    write_files({"parent.yaml": PARENT})
    assert is_stale(OWN + "--set speed=3")


def test_a_voice_that_is_offered_by_name_counts_by_its_files(is_stale):
    write_files({"r.jsonl": '{"text": "Hi", "voice": "a"}'})
    assert not is_stale("--set voices=[./a.onnx]")
    assert not is_stale("--set voices=[en_US-john-medium,./a.onnx]")
    write_files({"a.onnx": IN_THE_MIDDLE})
    assert is_stale("--set voices=[./a.onnx]")


def test_a_project_may_move(is_stale, tmp_path, monkeypatch):
    assert not is_stale(OWN + "--revision v1")
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "moved"))
    assert not is_stale(OWN + "--revision v1")


def test_bundled_defaults_do_not_count_but_a_users_file_among_them_does(
    is_stale, tmp_path, monkeypatch
):
    shipped = Path(omni_deploy_configs.__file__).parent
    assert {path.stem for path in shipped.glob("*.yaml")} == omni_deploy_configs.NAMES
    folder = shutil.copytree(shipped, tmp_path / "bundled")
    monkeypatch.setattr(omni_deploy_configs, "__file__", str(folder / "__init__.py"))
    monkeypatch.setattr(layers, "_BUNDLED_FOLDER", folder)
    (folder / "mine.yaml").write_text("base_config: vlm_voice\nspeed: 2")
    assert not is_stale("--deploy-config mine")
    with (folder / "vlm_voice.yaml").open("a") as file:
        file.write("\ndtype: float16\n")
    assert not is_stale("--deploy-config mine")
    (folder / "mine.yaml").write_text("base_config: vlm_voice\nspeed: 3")
    assert is_stale("--deploy-config mine")


def test_fingerprints_keep_their_form(is_stale):
    """Another value here would make every stored result stale."""
    is_stale(OWN + "--temperature 0.5 --set revision=v1")
    media = [hashlib.sha256(PICTURE).hexdigest()[:16]] * 3
    (result,) = records(Path("out"))
    assert result["fingerprint"].split(":") == ["d1abc5f8a633963c", "f4edcea5ea8a122d", *media]


def test_a_changed_file_is_seen_though_another_has_gone(is_stale):
    assert not is_stale(OWN)
    for name in ("a.ppm", "me.wav"):
        Path(name).unlink()
    assert not is_stale(OWN)
    write_files({"b.ppm": IN_THE_MIDDLE})
    assert is_stale(OWN)


def test_what_is_behind_a_url_counts(is_stale, seen):
    fetched = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.ppm"
            write_files({"r.jsonl": f'{{"image": "{url}"}}'})
            assert (is_stale(), fetched) == (False, ["/a.ppm"])
            assert seen[0].prompt.media["image"][0].tobytes() == PICTURE.partition(b"\n")[2]
            assert not is_stale()
            write_files({"a.ppm": IN_THE_MIDDLE})
            assert is_stale()
            Path("a.ppm").unlink()
            assert not is_stale()
            assert main(["generate", "--input", "r.jsonl", "-o", "new"]) == 1
            assert records(Path("new"))[0]["error"].startswith(f"image 0: cannot fetch {url}")
        finally:
            server.shutdown()


@pytest.fixture
def silent_host():
    with socket.create_server(("127.0.0.1", 0)) as host:
        yield host, f"http://127.0.0.1:{host.getsockname()[1]}/a.png"


@pytest.mark.parametrize(
    ("keys", "flags"), [({"timeout": 0.1}, []), ({}, ["--set", "request_timeout=0.1"])]
)
def test_a_time_out_covers_a_download(job, tmp_path, silent_host, keys, flags):
    rows = write_rows(tmp_path / "r.jsonl", [{"image": silent_host[1], **keys}])
    status, (result,) = job(rows, *flags)
    assert status == 1 and "more than 0.1 s" in result["error"]


def test_a_job_that_stops_waits_for_no_download(silent_host):
    (host, url), hashes = silent_host, contents.Contents()
    with ThreadPoolExecutor() as pool:
        hashing = pool.submit(hashes.of_voice, url)
        with host.accept()[0]:
            hashes.close()
            assert isinstance(hashing.exception(), EngineDeadError)


def test_a_file_is_read_once_for_all_rows_and_not_if_it_is_too_large(job, tmp_path, monkeypatch):
    read, file_sha256 = [], contents.file_sha256
    monkeypatch.setattr(contents, "file_sha256", lambda p: read.append(p.name) or file_sha256(p))
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 255\nrgb")
    (tmp_path / "large.ppm").write_bytes(PICTURE)
    rows = write_rows(tmp_path / "r.jsonl", [{"image": "large.ppm"}, *[{"image": "a.ppm"}] * 9])
    _, results = job(rows, "--set", "media_io_kwargs={image: {max_bytes: 99}}")
    assert ("max_bytes" in results[0]["error"], read) == (True, ["a.ppm"])
