"""A hearing stage beside the numbered ones: when it starts, what it is spared, how it recovers."""

import threading

import numpy as np
import psutil
import pytest
from helpers import TOY, chat, media, request_spans, wait_until
from toy_ears import Ears

from omni_runtime import EngineGenerateError, InputError, Omni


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
