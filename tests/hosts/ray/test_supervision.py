"""What the Ray host does about stages that hang, crash or cannot start."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from helpers import TOY, live_counts, wait_until
from toy_stages import expected_audio

from omni_runtime import EngineDeadError, EngineGenerateError, Omni, RequestTimeoutError

pytestmark = pytest.mark.usefixtures("shared_ray")


def replica(omni, stage_id):
    return omni.status()["stages"][stage_id]["replicas"][0]


def text_engine(**keywords):
    return Omni(deploy_config=TOY, output_modalities=["text"], **keywords)


def test_a_long_step_is_no_death(tmp_path):
    with text_engine(heartbeat_timeout=3) as omni:
        stream = omni.stream(f"first block:{tmp_path}/slow done")
        next(stream)
        time.sleep(4.5)
        (tmp_path / "slow").touch()
        assert [delta.text for delta in stream][-1] == "done "
        assert replica(omni, 0)["restarts"] == 0


def test_a_stuck_step_or_a_prepare_that_outlasts_its_request_gets_the_process_replaced(tmp_path):
    with text_engine(step_timeout=1) as omni:
        stream = omni.stream(f"first block:{tmp_path}/stuck last")
        words, stuck = [next(stream).text], psutil.Process(replica(omni, 0)["pid"])
        wait_until(lambda: not stuck.is_running())
        (tmp_path / "stuck").touch()
        assert words + [d.text for d in stream] == ["first ", f"block:{tmp_path}/stuck ", "last "]

        restarts = replica(omni, 0)["restarts"]
        with pytest.raises(RequestTimeoutError):
            omni.generate({"prompt": "wedge", "timeout": 1})
        wait_until(lambda: replica(omni, 0)["restarts"] == restarts + 1)


def test_a_request_that_kills_its_process_fails_alone():
    with text_engine() as omni:
        good, bad = omni.generate(["word " * 200, "a segfault"], on_error="return")
        assert good.text == "word " * 200
        assert bad.error_type == EngineGenerateError.__name__
        assert "alone in 3 crashes" in bad.error
        assert omni.generate("next")[0].text == "next "


def test_a_stage_that_keeps_failing_says_why_and_comes_back(tmp_path):
    fault = tmp_path / "fault"
    one_process = {"stage_1_process": "speech", "stage_2_process": "speech"}
    options = {"stage_1_broken_while": fault, "shm_threshold_bytes": 1, **one_process}
    with Omni(deploy_config=TOY, **options) as omni:
        fault.touch()
        psutil.Process(replica(omni, 1)["pid"]).kill()
        assert omni.generate({"prompt": "text", "modalities": ["text"]})[0].text == "text "
        for call in (lambda: omni.generate("spoken"), omni.check_health):
            with pytest.raises(EngineDeadError, match=r"'relay' did not start: .*the disk is gone"):
                call()
        assert replica(omni, 1)["state"] == "failed"
        fault.unlink()
        wait_until(lambda: omni.is_running)
        np.testing.assert_array_equal(omni.generate("back")[1].audio, expected_audio("back"))

        with pytest.raises(RequestTimeoutError, match=r"more than 0\.5 s"):
            omni.generate({"prompt": "forever", "timeout": 0.5})
        wait_until(lambda: live_counts(omni.status()) == [0, 0, 0])
        store = "object_store_memory"
        wait_until(lambda: ray.available_resources()[store] == ray.cluster_resources()[store])


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"stage_2_load_error": "no weights"}, "'speaker' did not start: .*no weights"),
        ({"init_timeout": 3}, "writer.* did not start within init_timeout"),
    ],
)
def test_a_failed_start_leaves_nothing_running(keywords, cause):
    with pytest.raises(EngineDeadError, match=cause):
        Omni(deploy_config=TOY, stage_0_load_seconds=600, **keywords)
    actors = ray._private.state.actors
    wait_until(lambda: all(actor["State"] == "DEAD" for actor in actors().values()))
    wait_until(lambda: not any(a["Pid"] and psutil.pid_exists(a["Pid"]) for a in actors().values()))


def test_a_stage_that_dies_while_another_loads_fails_the_start(tmp_path):
    go = tmp_path / "go"
    with ThreadPoolExecutor() as pool:
        start = pool.submit(Omni, deploy_config=TOY, report_to=tmp_path, stage_0_loading_until=go)
        wait_until(lambda: any(tmp_path.glob("Relay-*")))
        time.sleep(0.5)  # It has most likely said by now that it is loaded.
        psutil.Process(int(next(tmp_path.glob("Relay-*")).name.removeprefix("Relay-"))).kill()
        go.touch()
    with pytest.raises(EngineDeadError, match="'relay' died while"):
        start.result()
