"""Another program, which is in mid-reply on Ray."""

import subprocess
import sys

import psutil
from helpers import TOY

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
