"""Each stage dies once in the middle of a call, which goes on as if none had."""

import numpy as np
import psutil
import pytest
from helpers import wait_until
from toy_call import STAGES, audio_of, sentence, text_of, toy_call, until
from toy_stages import expected_audio

pytestmark = pytest.mark.usefixtures("shared_ray")


def test_a_dead_stage_costs_a_pause_and_not_the_call(tmp_path, monkeypatch):
    (tmp_path / "trapped_call.py").write_text(
        "import toy_call, toy_stages\n"
        + "".join(
            f"Stage_{key} = toy_stages.with_trap(toy_call.STAGES[{key!r}], {str(tmp_path)!r})\n"
            for key in STAGES
        )
    )
    monkeypatch.syspath_prepend(tmp_path)
    classes = {f"stage_{key}_class": f"trapped_call:Stage_{key}" for key in range(3)}
    hearing = {"class": "trapped_call:Stage_hearing"}
    with toy_call(executor="ray", hearing=hearing, **classes) as omni, omni.call() as call:

        def replica(key):
            status = omni.status()
            return (status[key] if key == "hearing" else status["stages"][key])["replicas"][0]

        wait_until(lambda: replica("hearing")["state"] == "running")
        for key in STAGES:
            trap = tmp_path / str(replica(key)["pid"])
            trap.write_text("1")
            call.send(audio=sentence())
            wait_until(trap.with_suffix(".sprung").exists)
            psutil.Process(int(trap.name)).kill()
            events = until(call, "reply_ended")
            assert (text_of(events), events[-1].finish_reason) == ("s0 s1 ", "stop")
            np.testing.assert_array_equal(audio_of(events), expected_audio("s0 s1"))
            assert replica(key)["restarts"] == 1
