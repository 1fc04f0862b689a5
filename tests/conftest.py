import os
from pathlib import Path

import pytest
import tiny_models
import torch
from ci_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)
from job_runs import job, seen  # noqa: F401 (fixtures)
from stand_in_hub import StandInHub
from tiny_minicpmo import write_minicpmo

# Some tests import ONNX Runtime themselves, ahead of the stages that would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_configure():
    """Each worker keeps to its own cores, as threads that spin for a busy core slow both down."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        own = cores[int(worker.removeprefix("gw")) % len(cores) :: count]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        torch.set_num_threads(len(own))


def pytest_collection_modifyitems(items):
    """The longest files go first, so that none runs on alone at the end."""
    longest = "real_weights recovery vectors speech pipeline supervision"
    longest += " clean_ends start placement playground host"
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(longest.split())}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="module")
def all_cores():
    """For a file that tests how cores are shared."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    yield
    os.sched_setaffinity(0, own)


@pytest.fixture(scope="module")
def shared_ray():
    """One embedded Ray without GPUs for a whole test file."""
    from omni_runtime.hosts.ray.start import ray_session

    with ray_session(num_gpus=0):
        yield


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return tiny_models.write_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def tiny_voice(tmp_path_factory):
    return tiny_models.write_voice(tmp_path_factory.mktemp("voice") / "tiny.onnx")


@pytest.fixture(scope="session")
def real_media():
    """A folder of real photos and speech, which is not part of the repository."""
    folder = Path(__file__).parents[2] / "shared" / "media"
    if not folder.is_dir():
        pytest.skip("the real media are not here")
    return folder


@pytest.fixture(scope="session")
def tiny_minicpmo(tmp_path_factory):
    return write_minicpmo(tmp_path_factory.mktemp("minicpmo"))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty hub on loopback and an empty cache, for this process and those that it starts."""
    with StandInHub(tmp_path_factory.mktemp("cache")) as hub:
        hub.take_over(monkeypatch)
        yield hub


@pytest.fixture
def write_yaml(tmp_path):
    def write(text, name="deploy.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write
