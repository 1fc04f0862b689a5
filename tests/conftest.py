"""Torch is imported late here, as xdist's own process runs no test and starts the workers after."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from ci_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)
from job_runs import job, seen  # noqa: F401 (fixtures)
from stand_in_hub import StandInHub

# Some tests import ONNX Runtime themselves, ahead of the stages that would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

collect_ignore = ["clients"]  # `make check-clients` runs them, in an environment of their own.

# They go first, so that none runs on alone at the end.
SHARED_RAY = "shared-ray"
LONGEST = [SHARED_RAY, "hosts", "stages", "server", "test_packaging.py"]

_groups, _shared_ray = {}, ExitStack()


def pytest_configure():
    """Each worker keeps to its own cores, as threads that spin for a busy core slow both down."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        own = cores[int(worker.removeprefix("gw")) % len(cores) :: count]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each full collection of garbage would otherwise go through all that the imports made."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a file at a time, or all the files that share a Ray."""
    for item in items:
        _groups.setdefault(item.path, item.nodeid.partition("::")[0].removeprefix("tests/"))
        if "shared_ray" in item.fixturenames:
            _groups[item.path] = SHARED_RAY
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_groups[item.path]))
    ranks = {name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(_groups[item.path].partition("/")[0], len(ranks)))


@pytest.fixture(scope="module")
def shared_ray():
    """An embedded Ray without GPUs. It lasts until a file comes that does not use it."""
    from omni_runtime.hosts.ray.start import ray_session

    _shared_ray.enter_context(ray_session(num_gpus=0))


def pytest_runtest_setup(item):
    if _groups[item.path] != SHARED_RAY:
        _shared_ray.close()


def pytest_sessionfinish():
    _shared_ray.close()


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from tiny_models import write_vlm

    return write_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def tiny_voice(tmp_path_factory):
    from tiny_models import write_voice

    return write_voice(tmp_path_factory.mktemp("voice") / "tiny.onnx")


@pytest.fixture(scope="session")
def real_media():
    """A folder of real photos and speech, which is not part of the repository."""
    folder = Path(__file__).parents[2] / "shared" / "media"
    if not folder.is_dir():
        pytest.skip("the real media are not here")
    return folder


@pytest.fixture(scope="session")
def tiny_minicpmo(tmp_path_factory):
    from tiny_minicpmo import write_minicpmo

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
