import pytest
from helpers import TOY

from omni_runtime import ConfigError
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.deploy.placement import plan_workers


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
