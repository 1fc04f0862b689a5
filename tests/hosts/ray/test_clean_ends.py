"""However the caller's process ends, nothing of ours stays behind."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from helpers import TOY, is_gone, wait_until

from omni_runtime import Omni
from omni_runtime.hosts.ray.start import ray_session

SPEAKING = """
import signal, sys
from omni_runtime import Omni
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
options = {f"stage_{i}_process": "all" for i in range(3)} | {"shm_threshold_bytes": 1}
omni = Omni(deploy_config=sys.argv[1], ray_address=sys.argv[2], **options)
for count, delta in enumerate(omni.stream("forever")):
    if count == 9:
        print(omni.status()["stages"][0]["replicas"][0]["pid"], flush=True)
"""


def start_speaking(address):
    command = [sys.executable, "-c", SPEAKING, TOY, address]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return driver, psutil.Process(int(driver.stdout.readline()))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_mid_reply_leaves_no_process_and_no_shared_memory(how):
    driver, stage = start_speaking("local")
    with driver:
        family = psutil.Process(driver.pid).children(recursive=True)
        mapped = {m.path for m in stage.memory_maps() if m.path.startswith("/dev/shm/")}
        driver.send_signal(how)
    assert stage in family
    assert mapped
    wait_until(lambda: all(map(is_gone, family)), timeout=30)
    assert not [path for path in mapped if Path(path).exists()]


def test_the_users_ray_outlives_a_killed_caller_and_two_engines_and_gets_its_gpu_back():
    with ray_session(num_gpus=2):
        driver, stage = start_speaking(ray.get_runtime_context().gcs_address)
        with driver:
            wait_until(lambda: ray.available_resources().get("GPU") == 1)
            driver.kill()
        wait_until(lambda: is_gone(stage) and ray.available_resources().get("GPU") == 2)

        options = {"deploy_config": TOY, "output_modalities": ["text"]}
        with Omni(**options) as first:
            with Omni(**options) as second:
                assert second.generate("two")[0].text == "two "
            assert first.generate("one")[0].text == "one "
        wait_until(lambda: ray.available_resources().get("GPU") == 2)
