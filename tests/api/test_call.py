"""`omni.call` as a program uses it."""

import asyncio
import gc
import random
import threading

import numpy as np
import pytest
import soxr
from helpers import live_counts, request_spans, wait_until
from toy_call import Parrot, audio_of, sentence, text_of, toy_call, until
from toy_stages import SAMPLES_PER_LETTER, call_word, expected_audio

from omni_runtime import AsyncOmni, EngineDeadError, InputError, SamplingParams
from omni_runtime.samples import sample_image

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    with toy_call(log_dir=tmp_path_factory.mktemp("logs")) as omni:
        yield omni


def history():
    return [
        (message["role"], *(part.get("text", part["type"]) for part in message["content"]))
        for message in Parrot.prompts[-1].messages
    ]


def is_idle(omni):
    status, threads = omni.status(), [thread.name for thread in threading.enumerate()]
    return not any([*live_counts(status), *status["requests"].values(), "call" in threads])


@pytest.mark.parametrize(("rate", "size"), [(16_000, 10**9), (48_000, 960), (8000, 37)])
def test_a_recording_is_heard_and_answered_turn_by_turn(omni, rate, size):
    samples = np.tile(soxr.resample(sentence(2)[0], 16_000, rate), 2)
    samples = (samples * 32767).astype(np.int16) if size == 960 else samples
    with omni.call(system="Be brief.") as call:
        for start in range(0, len(samples), size):
            call.send(audio=(samples[start : start + size], rate))
        call.end_input()
        events = list(call)
    steps = ["speech_started", "speech_stopped", "heard", "reply_ended"]
    assert [(e.turn, e.type) for e in events if e.type not in ("text", "audio")] == [
        (turn, step) for turn in (0, 1) for step in steps
    ]
    assert text_of(events) == "s0 s1 " * 2
    np.testing.assert_array_equal(audio_of(events), expected_audio("s0 s1 " * 2))
    assert history() == [
        ("system", "Be brief."),
        ("user", "s0 s1"),
        ("assistant", "s0 s1 "),
        ("user", "s0 s1"),
    ]


def test_speech_that_runs_to_the_end_of_the_input_is_answered(omni):
    with omni.call() as call:
        call.send(audio=sentence(0))
        call.end_input()
        assert text_of(call) == "s0 s1 "
        with pytest.raises(InputError, match="no more input"):
            call.send(text="more")


def test_the_caller_interrupts_and_the_model_keeps_what_was_played(omni):
    with omni.call() as call:
        call.send(text="one two three forever")
        while (
            sum(len(event.audio) for event in until(call, "audio")[-1:]) != 7 * SAMPLES_PER_LETTER
        ):
            pass
        call.send(audio=sentence())
        until(call, "speech_started")
        call.interrupt(played_ms=8 * SAMPLES_PER_LETTER / 24)
        assert next(call).finish_reason == "interrupted"
        assert until(call, "reply_ended")[-1].finish_reason == "stop"
        call.send(text="and now")
        until(call, "reply_ended")
    assert history()[1] == ("assistant", "one two")


def test_an_interruption_does_not_stop_the_turn_that_is_sent_after_it(omni):
    is_busy, may_go_on = threading.Event(), threading.Event()

    def keep_busy(_):
        is_busy.set()
        may_go_on.wait()

    with omni.call() as call:
        call._driver.post(keep_busy, at_once=True)
        is_busy.wait()
        call.interrupt()
        call.send(text="hello")
        call.end_input()
        may_go_on.set()
        assert text_of(call) == "hello "


def test_push_to_talk_takes_the_sound_to_its_last_sample(omni):
    with omni.call(turn_detection=None) as call:
        call.commit()
        assert "0 ms of sound" in next(call).text
        call.send(audio=(np.zeros(2400, np.float32), 24_000))
        call.commit()
        assert (heard := next(call)).type == "heard" and heard.end_ms == 100
        call.send(audio=sentence(2))
        call.commit()
        assert text_of(until(call, "reply_ended")) == "s0 s1 "


def test_a_tool_may_answer_after_the_input_has_ended(omni):
    with omni.call(tools=[TOOL]) as call:
        call.send(text=f"wait {call_word('look', at='sky')}", image=sample_image())
        call.end_input()
        events = []
        for event in call:
            events.append(event)
            if event.type == "tool_call":
                assert (event.name, event.arguments) == ("look", '{"at":"sky"}')
                call.tool_result(event.call_id, "blue")
    assert [e.finish_reason for e in events if e.type == "reply_ended"] == ["tool_calls", "stop"]
    assert text_of(events) == "wait blue " and history()[0][1] == "image"


def test_a_tool_that_never_answers_holds_up_no_ending(omni):
    with omni.call(tools=[TOOL]) as call:
        call.send(text=call_word("look"))
        call.end_input()
        assert [event.type for event in call] == ["tool_call", "reply_ended"]


def test_a_failed_reply_is_an_event_and_the_call_goes_on(omni):
    with omni.call() as call:
        call.send(text="break-relay")
        *_, error, ended = until(call, "reply_ended")
        assert "the relay broke" in error.text and ended.finish_reason == "error"
        call.send(text="fine")
        assert until(call, "reply_ended")[-1].finish_reason == "stop"


def test_a_picture_that_the_model_refuses_fails_one_reply_only(omni):
    with omni.call() as call:
        reasons = []
        for image in (sample_image(), sample_image(), None):
            call.send(text="look", image=image)
            reasons.append(until(call, "reply_ended")[-1].finish_reason)
    assert reasons == ["stop", "error", "stop"] and history()[0][1] == "image"


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"mode": "duplex"}, "cannot listen while it speaks"),
        ({"turn_detection": "loud"}, "turn_detection: type"),
        ({"turn_detection": {"silence_ms": 1}}, "did you mean 'silence_duration_ms'"),
        ({"tools": [{"type": "function"}]}, "name"),
        ({"tools": iter([TOOL])}, "must be a list"),
        ({"system": 5}, "string"),
        ({"sampling_params_list": [SamplingParams()] * 4}, "4 entries"),
    ],
)
def test_bad_keywords_are_refused_before_the_call(omni, keywords, problem):
    with pytest.raises(InputError, match=problem):
        omni.call(**keywords)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "give audio"),
        ({"audio": (np.zeros((2, 99)), 16_000)}, "mono"),
        ({"audio": ([1, 2, 3], 16_000)}, "int16"),
        ({"audio": (np.full(9, np.nan), 16_000)}, "audio: "),
        ({"audio": (np.zeros(9), 16)}, "sample rate"),
        ({"image": b"no picture"}, "image: "),
        ({"text": " "}, "empty"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_trace(omni, given, problem):
    with omni.call() as call:
        with pytest.raises(InputError, match=problem):
            call.send(**given)
        call.send(audio=(np.zeros(0), 16_000), text="hello")
        until(call, "reply_ended")
    assert history() == [("user", "hello")]


def test_calls_that_are_dropped_at_any_moment_leave_nothing_behind(omni):
    choose, (samples, rate) = random.Random(0).randrange, sentence()
    for number in range(60):
        call = omni.call()
        call.send(text="forever")
        for _ in range(choose(4)):
            next(call)
        call.send(audio=(samples[: choose(len(samples))], rate))
        if number % 2:
            call.close()
    del call
    gc.collect()
    wait_until(lambda: is_idle(omni))


def test_the_profile_has_each_part_of_the_delay(omni):
    omni.start_profile(stages=[2])
    with omni.call() as call:
        call.send(audio=sentence())
        delay = until(call, "reply_ended")[-1].delay_ms
    spans = request_spans(omni.stop_profile()[-1]).values()
    names = {event["name"] for own in spans for events in own.values() for event in events}
    assert {f"delay: {part}" for part in delay if part != "total"} <= names


def test_an_async_call_ends_with_an_error_when_its_engine_closes():
    async def talk():
        async with toy_call(AsyncOmni, output_modalities=["text"]) as omni, omni.call() as call:
            await call.send(audio=sentence())
            events = []
            async for event in call:
                events.append(event)
                if event.type == "reply_ended":
                    omni.close()
        with pytest.raises(EngineDeadError):
            omni.call()
        return events

    events = asyncio.run(talk())
    assert text_of(events) == "s0 s1 " and isinstance(events[-1].error, EngineDeadError)
    assert "audio" not in {event.type for event in events}
