"""However the caller's process ends, nothing of ours stays behind."""

import signal
from pathlib import Path

import psutil
import pytest
from callers import start_speaking
from helpers import is_gone, wait_until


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
