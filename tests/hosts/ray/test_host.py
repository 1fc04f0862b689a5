"""What only the Ray host does: processes, shared memory and death."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from helpers import ONE_PROCESS, TOY, live_counts, wait_until
from toy_stages import SAMPLES_PER_LETTER, expected_audio

from omni_runtime import ConfigError, EngineGenerateError, Omni, SamplingParams
from omni_runtime.worker.cores import usable_cores

pytestmark = pytest.mark.usefixtures("shared_ray")


def pids(omni):
    return [replica["pid"] for stage in omni.status()["stages"] for replica in stage["replicas"]]


def test_tensors_use_shared_memory_from_the_threshold_up():
    five_letters = 5 * SAMPLES_PER_LETTER * 4
    with Omni(deploy_config=TOY, shm_threshold_bytes=five_letters) as omni:
        _, audio = omni.generate("four fives sixsix")
        np.testing.assert_array_equal(audio.audio, expected_audio("four fives sixsix"))
        writer, relay, speaker = omni.status()["stages"]
        promised = {"pid", "node_id", "device", "running", "waiting", "restarts", "state"}
        assert set(writer["replicas"][0]) >= promised
        assert writer["bytes_shared"] == 0
        assert relay["bytes_shared"] == speaker["bytes_shared"] == 11 * SAMPLES_PER_LETTER * 4
        assert 4 * SAMPLES_PER_LETTER * 4 < relay["bytes_inline"] < five_letters

        *good, bad = omni.generate(["a " * 200, "b " * 20 + "unsendable c"], on_error="return")
        assert [item.error for item in good] == [None, None]
        assert "type object cannot be sent" in bad.error
        with pytest.raises(EngineGenerateError, match="could not read a message"):
            omni.generate("x", SamplingParams(extra_args={"keys": {(1, 2): 3}}))
        wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])
        started = pids(omni)
        assert len({*started, os.getpid()}) == 4
    wait_until(lambda: not any(map(psutil.pid_exists, started)))


def test_replicas_share_the_load_and_stages_of_one_process_hand_over_by_reference():
    speech = {"stage_1_process": "speech", "stage_1_num_replicas": 2}
    speech |= {"stage_2_process": "speech", "stage_2_num_replicas": 2}
    with Omni(deploy_config=TOY, **speech) as omni:
        word = "w" * 40
        np.testing.assert_array_equal(omni.generate(word)[1].audio, expected_audio(word))
        items = omni.generate(["word " * 100] * 2)
        assert {item.replica_id for item in items[1::2]} == {0, 1}
        writer, *others = pids(omni)
        assert others[:2] == others[2:]
        assert len({writer, *others}) == 3
        edges = [edge for edge in omni.status()["edges"] if edge["to_stage"] == 2]
        assert sum(edge["messages"] for edge in edges) > 0
        assert sum(edge["bytes_inline"] + edge["bytes_shared"] for edge in edges) == 0


@pytest.fixture
def all_cores():
    """This process and Ray's are not held to their xdist worker's share."""

    def allow(cores):
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.cpu_affinity(list(cores))

    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    allow(os.sched_getaffinity(os.getppid()))
    yield
    allow(own)


def test_an_idle_stage_leaves_its_cores_to_the_busy_one(all_cores):
    classes = {"stage_0_class": "toy_stages:CoreCounter", "stage_1_class": "toy_stages:Hog"}
    with Omni(deploy_config=TOY, **classes) as omni:

        def offered():
            return omni.generate({"prompt": "a b", "modalities": ["text"]})[0].outputs[0].token_ids

        cores = usable_cores()
        assert offered()[-1] == cores
        hogging = omni.stream("word")
        next(hogging)
        wait_until(lambda: offered()[-1] == max(1, cores // 2))
        hogging.close()
        wait_until(lambda: offered()[-1] == cores)


def test_another_program_joins_by_address_and_leaves_ray_running():
    address = ray.get_runtime_context().gcs_address
    script = (
        "from omni_runtime import Omni\n"
        f"omni = Omni(deploy_config={str(TOY)!r}, ray_address={address!r}, **{ONE_PROCESS})\n"
        "omni.generate('joined')\n"
        "print(omni.status()['stages'][0]['replicas'][0]['node_id'])\n"  # It exits without close.
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-1] == ray.get_runtime_context().get_node_id()
    assert ray.nodes()[0]["Alive"]
    with pytest.raises(ConfigError, match="already connected"):
        Omni(deploy_config=TOY, ray_address="127.0.0.1:1")


def test_workers_get_the_callers_token_and_run_one_commit(hub, tmp_path, monkeypatch, capfd):
    """Ray was started without the token, as a cluster is. Each stage has a cache of its own."""
    keywords = {"model": "some/model", "fetch": "config.json", "report_to": tmp_path}
    for stage_id in range(3):
        home = tmp_path / f"node{stage_id}"
        commit = hub.publish("some/model", {"config.json": stage_id})
        refs = home / "models--some--model" / "refs"
        refs.mkdir(parents=True)
        (refs / "main").write_text(commit)
        own = {"HF_HUB_CACHE": str(home), "HF_TOKEN_PATH": str(home / "token"), "HF_TOKEN": ""}
        keywords[f"stage_{stage_id}_env"] = hub.environment | own
    keywords["stage_1_env"]["HF_TOKEN"] = "hf_of_the_node"
    (tmp_path / "node2" / "token").write_text("hf_of_a_login")
    monkeypatch.setenv("HF_TOKEN", secret := "hf_made_up_for_the_caller")
    with Omni(deploy_config=TOY, **keywords) as omni:
        shown = [omni.status(), omni.stage_configs, ray._private.state.actors()]
    assert hub.tokens == {f"Bearer {t}" for t in (secret, "hf_of_the_node", "hf_of_a_login")}
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*-*")]
    assert len(reports) == 3
    assert len({report["fetched"] for report in reports}) == 1
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    shown += [capfd.readouterr(), *(p.read_bytes() for p in logs.rglob("*") if p.is_file())]
    assert secret not in str(shown)
