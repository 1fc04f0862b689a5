import os
from pathlib import Path

import pytest
import tiny_models
from tiny_minicpmo import write_minicpmo

# Some tests import ONNX Runtime themselves, ahead of the stages that would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def shared_ray():
    """One embedded Ray without GPUs for a whole test file."""
    from omni_runtime.hosts.ray_start import ray_session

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
def write_yaml(tmp_path):
    def write(text, name="deploy.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write
