"""A hearing stage beside the numbered ones: when it starts, what it is spared, how it recovers."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from helpers import TOY, chat, media, request_spans, wait_until
from toy_ears import Ears

from omni_runtime import EngineDeadError, EngineGenerateError, InputError, Omni
from omni_runtime.deploy.schema import HEARING_ID


def start(executor="inline", **options):
    return Omni(
        deploy_config=TOY, executor=executor, stage_0_class="toy_ears:DeafWriter", **options
    )


def clip(seconds, level=1.0):
    return np.full(seconds * 16000, level, np.float32)


def said(seconds):
    return " ".join(f"Second {number}." for number in range(seconds))


def ears(omni):
    return omni.status()["hearing"]["replicas"][0]


def is_at_rest(omni):
    coordinator = omni._coordinator
    return not (coordinator._admitted or coordinator._errands or ears(omni)["running"])


def test_it_starts_at_the_first_clip_and_is_no_numbered_stage(tmp_path):
    with start(max_requests=1, log_dir=tmp_path) as omni:
        omni.generate("Hello")
        assert (ears(omni)["state"], ears(omni)["pid"]) == ("idle", None)
        assert omni.num_stages == len(omni.status()["stages"]) == 3
        omni.start_profile(stages=["hearing"])
        prompt = chat(*(media("audio", each) for each in (clip(2), clip(1, 0), clip(1))))
        text, speech = omni.generate(prompt)
        trace, timeline = omni.stop_profile()
        assert ears(omni)["state"] == "running"
    assert text.heard == speech.heard == [said(2), "", said(1)]
    assert text.text.split() == f"{said(2)} {said(1)}".split()
    assert "hearing" in text.metrics["stage_metrics"]
    assert trace.name.endswith("_hearing_replica0.json")
    assert "hearing[0]" in request_spans(timeline)[text.request_id]


def test_a_transcript_streams_and_passes_through_no_other_stage():
    with start() as omni:
        deltas = list(omni.stream({"transcribe": clip(3)}))
        (whole,) = omni.generate({"transcribe": clip(3)})
        assert [stage["replicas"][0]["requests"] for stage in omni.status()["stages"]] == [0, 0, 0]
    assert [delta.transcript.position for delta in deltas] == [1, 2, 3]
    assert whole.text == "".join(delta.text for delta in deltas) == said(3)
    assert whole.transcript.segments == [delta.transcript.segments[0] for delta in deltas]


def test_a_clip_is_heard_once_for_each_client_even_if_its_first_request_is_aborted(monkeypatch):
    may_hear, heard, real = threading.Event(), [], Ears.recognise
    monkeypatch.setattr(
        Ears, "recognise", lambda *args: heard.append(1) or (may_hear.wait(60) and real(*args))
    )
    prompt, replies = chat(media("audio", clip(2)), modalities=["text"]), []
    with start() as omni:
        under_way = omni._coordinator.hearing._under_way
        thread = threading.Thread(target=lambda: replies.extend(omni.generate([prompt, prompt])))
        thread.start()
        wait_until(lambda: heard and [len(each.waiting) for each in under_way.values()] == [2])
        (shared,) = under_way.values()
        omni.abort(shared.ticket.request_id)
        may_hear.set()
        thread.join()
        assert sorted(item.outputs[0].finish_reason for item in replies) == ["abort", "stop"]
        assert omni.generate(prompt)[0].heard == [said(2)]
        assert len(heard) == 1
        omni.generate(prompt | {"cache_salt": "another"})
        assert len(heard) == 2


def test_a_clip_is_given_up_with_its_request_or_when_its_words_cannot_fit():
    with start(hearing_step_seconds=0.002) as omni:
        prompt = chat(media("audio", clip(1000)))
        with pytest.raises(InputError, match=r"^prompt 0: the words .* context of 100 tokens"):
            omni.generate(prompt)
        (item,) = omni.generate(prompt | {"timeout": 0.05}, on_error="return")
        assert item.error_type == "RequestTimeoutError"
        wait_until(lambda: is_at_rest(omni))
        assert ears(omni)["requests"] == 0


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_a_failed_start_costs_its_request_and_a_death_no_word(shared_ray, executor, tmp_path):
    (broken := tmp_path / "broken").touch()
    options = {"hearing_broken_while": str(broken), "hearing_step_seconds": 0.02}
    with start(executor, output_modalities=["text"], **options) as omni:
        with pytest.raises(
            EngineGenerateError, match=r"^prompt 0: stage 'hearing' .* disk is gone"
        ):
            omni.generate(chat(media("audio", clip(1))))
        assert omni.is_running and omni.generate("Hello")
        broken.unlink()
        omni.warm_up()
        wait_until(lambda: ears(omni)["state"] == "running")
        deltas = []
        for delta in omni.stream({"transcribe": clip(40)}):
            deltas.append(delta)
            if len(deltas) == 3 and executor == "ray":
                psutil.Process(ears(omni)["pid"]).kill()
        assert ears(omni)["restarts"] == (executor == "ray")
    assert "".join(delta.text for delta in deltas) == said(40)
    assert [each.start for delta in deltas for each in delta.transcript.segments] == [*range(40)]


def test_a_profile_that_stops_while_it_starts_leaves_it_not_recording(shared_ray, monkeypatch):
    from omni_runtime.hosts.ray.supervisor import Supervisor

    is_introduced, may_go_on, real = threading.Event(), threading.Event(), Supervisor._announce
    with start("ray", output_modalities=["text"]) as omni:
        host = omni._coordinator.host
        monkeypatch.setattr(
            Supervisor, "_announce", lambda own: (is_introduced.set(), may_go_on.wait(), real(own))
        )
        host.profile(True, [HEARING_ID])
        omni.warm_up()
        assert is_introduced.wait(60)
        recordings = host.profile(False, [HEARING_ID])
        may_go_on.set()
    assert list(recordings) == [(HEARING_ID, 0)]


def test_python_does_not_end_under_a_thread_that_loads_it(tmp_path):
    program = (
        f"from omni_runtime import Omni; Omni(deploy_config={str(TOY)!r}, executor='inline', "
        "stage_0_class='toy_ears:DeafWriter', hearing_load_seconds=1, "
        f"hearing_report_to={str(tmp_path)!r}).warm_up()"
    )
    path = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, check=True
    )
    assert list(tmp_path.glob("Ears-*"))


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_closing_while_it_loads_ends_its_request_and_leaves_nothing(shared_ray, executor, tmp_path):
    def leftovers():
        return [each for each in threading.enumerate() if each.name.startswith("hearing")]

    options = {"output_modalities": ["text"], "hearing_loading_until": str(tmp_path / "go")}
    with ThreadPoolExecutor() as pool:
        with start(executor, **options) as omni:
            reply = pool.submit(omni.generate, chat(media("audio", clip(1))))
            wait_until(lambda: ears(omni)["state"] == "starting" and leftovers())
            assert omni.generate("Hello")
        with pytest.raises(EngineDeadError, match="closed"):
            reply.result()
    (tmp_path / "go").touch()
    wait_until(lambda: not leftovers())
