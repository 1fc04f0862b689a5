"""The embedded Ray stays on loopback, and Ray is loaded only when it is used."""

import ipaddress
import json
import subprocess
import sys

import pytest
from helpers import TOY

# Ray is imported first, as a user's script might. If the protection has stopped working, the
# tripwires end the start before anything can leave this machine.
EMBEDDED = f"""
import contextlib, json, os, psutil, ray, threading, time
from concurrent.futures import ThreadPoolExecutor
from ray._private import ray_constants, services

def start_process(command, process_type, *args, **kwargs):
    assert process_type != ray_constants.PROCESS_TYPE_DASHBOARD, "the dashboard would start"
    started.append(process_type)
    return real_start(command, process_type, *args, **kwargs)

def look_up_address(*args, **kwargs):
    raise SystemExit("Ray would look for its public address")

started, real_start = [], services.start_ray_process
services.start_ray_process = start_process
assert services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = look_up_address

os.environ.pop("RAY_worker_niceness", None)
os.nice(1)
from omni_runtime import Omni
with ThreadPoolExecutor(1) as pool:
    starter = pool.submit(threading.get_native_id).result()
    omni = pool.submit(Omni, deploy_config={str(TOY)!r}, ray_address="local").result()
while os.path.exists(f"/proc/self/task/{{starter}}"):
    time.sleep(0.01)
with omni:
    text = omni.generate("alive")[0].text
    children = psutil.Process().children(recursive=True)
    sockets, commands = [], []
    for process in [psutil.Process(), *children]:
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers.
            sockets += process.net_connections("inet")
            commands.append(" ".join(process.cmdline()[:3]))
    report = dict(
        text=text,
        started=started,
        nice=[os.nice(0)] + [
            psutil.Process(stage["replicas"][0]["pid"]).nice() for stage in omni.status()["stages"]
        ],
        commands=commands,
        addresses=[end.ip for s in sockets for end in (s.laddr, s.raddr) if end],
    )
alive = psutil.wait_procs(children, timeout=30)[1]
report["left"] = [p.name() for p in alive if p.status() != psutil.STATUS_ZOMBIE]

report["later"] = later = []
setattr(ray, "init", lambda *args, **options: later.append("started with its defaults"))
for call in (omni.status, lambda: ray.put(1)):
    try:
        call()
    except Exception:
        later.append("refused")
print(json.dumps(report))
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def report():
    return run(EMBEDDED)


def test_ray_outlives_the_thread_that_started_it_and_never_restarts_by_itself(report):
    assert (report["text"], report["later"]) == ("alive ", ["refused", "refused"])


def test_embedded_ray_stays_on_loopback_keeps_the_priority_and_leaves_nothing_running(report):
    assert {"gcs_server", "raylet"} <= set(report["started"]), "the tripwire was not in the path"
    assert "monitor" not in report["started"]
    assert not [command for command in report["commands"] if "dashboard.py" in command]
    assert report["addresses"]
    for address in set(report["addresses"]):
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, address
    assert len(set(report["nice"])) == 1 < len(report["nice"])
    assert report["left"] == []


def test_the_package_and_the_inline_host_do_not_import_ray():
    script = f"""
import json, os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
import omni_runtime, omni_runtime.cli
class Watch:
    def find_spec(self, name, *args):
        if name == "onnxruntime":
            assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1", "ONNX Runtime would phone home"
sys.meta_path.insert(0, Watch())
import omni_stages.piper
light = [name for name in ("ray", "torch", "onnxruntime") if name in sys.modules]
with omni_runtime.Omni(deploy_config={str(TOY)!r}, executor="inline") as omni:
    omni.generate("hello")
print(json.dumps([light, "ray" in sys.modules]))
"""
    assert run(script) == [["onnxruntime"], False]
