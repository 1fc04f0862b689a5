import json
import time

import pytest
import ray
from helpers import TOY, wait_until

from omni_runtime import ConfigError, EngineDeadError, Omni
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.deploy.placement import plan_workers
from omni_runtime.hosts.ray.start import ray_session


def plan(num_gpus, **keywords):
    config = load_deploy_config(TOY, keywords)
    return plan_workers(config, config.stages, num_gpus)


@pytest.mark.parametrize(
    ("num_gpus", "keywords", "cards"),
    [
        (0, {}, [None, None, None]),
        (0, {"stage_0_devices": "0"}, [None, None, None]),
        (1, {}, [0, 0, 0]),
        (2, {}, [0, 1, 1]),
        (8, {}, [0, 1, 2]),
        (3, {"stage_1_devices": "cpu"}, [0, None, 1]),
        (3, {"stage_2_devices": 0}, [1, 2, 0]),
        (3, {"stage_0_devices": "1", "stage_2_devices": 1}, [1, 0, 1]),
        (4, {"stage_1_num_replicas": 2, "stage_1_devices": 2}, [0, 2, 3, 1]),
        (3, {"stage_1_num_replicas": 2, "stage_1_devices": "1,1"}, [0, 1, 1, 2]),
        (3, {"stage_1_process": "speech", "stage_2_process": "speech"}, [0, 1]),
    ],
)
def test_cards(num_gpus, keywords, cards):
    assert [worker.gpu for worker in plan(num_gpus, **keywords)] == cards


def test_stages_without_a_stated_share_split_what_is_left():
    workers = plan(1, stage_0_gpu_memory_utilization=0.6)
    shares = [share for worker in workers for share in worker.memory_shares.values()]
    assert shares == pytest.approx([0.6, 0.15, 0.15])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stage_2_devices": 2}, "'speaker' on GPU 2, but only 2 GPU"),
        ({"gpu_memory_utilization": 0.6}, "GPU 1 cannot hold .*relay 0.6, speaker 0.6.* 1.20"),
        ({"stage_1_gpu_memory_utilization": 0.95}, "leaves nothing"),
        ({"stage_0_devices": "0,1"}, "2 GPUs for 1 replica"),
        (
            {
                "stage_1_process": "p",
                "stage_2_process": "p",
                "stage_1_devices": 0,
                "stage_2_devices": 1,
            },
            "process 'p' have different devices",
        ),
        (
            {"stage_1_process": "p", "stage_2_process": "p", "stage_1_num_replicas": 2},
            "process 'p' have different num_replicas",
        ),
    ],
)
def test_a_layout_that_cannot_fit_says_why(keywords, message):
    with pytest.raises(ConfigError, match=f"toy.yaml: .*{message}"):
        plan(2, **keywords)


@pytest.fixture(scope="module")
def three_declared_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "7,5,6")
        with ray_session(num_gpus=3):
            yield


@pytest.mark.usefixtures("three_declared_gpus")
@pytest.mark.parametrize(
    ("keywords", "visible", "shares"),
    [
        ({}, ["7", "5", "6"], [0.9, 0.9, 0.9]),
        (
            {"stage_0_devices": "2", "stage_1_devices": "cpu", "stage_2_devices": "2"},
            ["6", "", "6"],
            [0.45, 0, 0.45],
        ),
        ({f"stage_{i}_devices": 0 for i in range(3)}, ["7", "7", "7"], [0.3, 0.3, 0.3]),
    ],
)
def test_what_each_actor_is_given(tmp_path, keywords, visible, shares):
    flavour = {"stage_0_env": {"TOY_FLAVOUR": 3}}
    with Omni(deploy_config=TOY, report_to=tmp_path, **flavour, **keywords) as omni:
        assert omni.generate("works")[0].text == "works "
    given = [
        json.loads(next(tmp_path.glob(f"{name}-*")).read_text())
        for name in ("Writer", "Relay", "Speaker")
    ]
    assert [report["visible"] for report in given] == visible
    assert [report["device"] for report in given] == ["cuda:0" if v else "cpu" for v in visible]
    assert [report["share"] for report in given] == pytest.approx(shares)
    assert [report["flavour"] for report in given] == ["3", None, None]
    wait_until(lambda: ray.available_resources().get("GPU") == 3)


@pytest.mark.usefixtures("three_declared_gpus")
def test_cards_that_others_hold_are_an_error_not_a_wait(monkeypatch):
    with Omni(deploy_config=TOY, output_modalities=["text"]):
        monkeypatch.setattr("omni_runtime.hosts.ray.placement._RESERVE_TIMEOUT_S", 2)
        with pytest.raises(ConfigError, match=r"needs 3 GPU\(s\), but Ray has 2 free"):
            Omni(deploy_config=TOY)


@pytest.mark.usefixtures("three_declared_gpus")
def test_a_card_that_does_not_answer_is_an_error_not_a_wait(monkeypatch):
    wait_until(lambda: ray.available_resources().get("GPU") == 3)
    monkeypatch.setattr("omni_runtime.hosts.ray.placement._own_card", lambda: time.sleep(600))
    with pytest.raises(EngineDeadError, match=r"on GPU 2 did not start within init_timeout"):
        Omni(deploy_config=TOY, init_timeout=2)
    wait_until(lambda: ray.available_resources().get("GPU") == 3)
