"""`{"speak": iterator}`: how the caller's iterator is read, on toy stages."""

import asyncio
import io
import itertools
import os
import signal
import threading

import numpy as np
import pytest
from helpers import TOY, live_counts, wait_until
from toy_stages import expected_audio

from omni_runtime import AsyncOmni, InputError, Omni, RequestTimeoutError

FED = {"deploy_config": TOY, "stage_0_class": "toy_stages:Dictation"}
NARROW = {f"stage_{stage_id}_max_queued_chunks": 2 for stage_id in range(3)}


@pytest.fixture(scope="module")
def omni():
    with AsyncOmni(**FED, executor="inline") as waiting, Omni(**FED, executor="inline") as omni:
        omni.waiting = waiting
        yield omni


def is_idle(omni):
    status = omni._coordinator.status()
    return not any([*live_counts(status), *status["requests"].values()])


def audio_of(deltas):
    return np.concatenate([delta.audio for delta in deltas])


class Broken(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")


def test_a_blocked_iterator_holds_up_neither_its_audio_nor_other_requests(omni):
    goes_on = threading.Event()

    def words():
        yield from ("one ", "", "three ")
        goes_on.wait()
        yield "eleven"

    stream = omni.stream({"speak": words()})
    deltas = [next(stream), next(stream)]
    (other,) = omni.generate({"speak": io.StringIO("a\nfile\n")})
    np.testing.assert_array_equal(other.audio, expected_audio("a file"))
    goes_on.set()
    np.testing.assert_array_equal(audio_of([*deltas, *stream]), expected_audio("one three eleven"))


def test_its_exception_reaches_the_caller_as_it_is(omni):
    def words():
        yield "one "
        raise error

    error = Broken(429, "slow down")
    with pytest.raises(Broken) as caught:
        omni.generate({"speak": words()})
    assert caught.value is error
    failed, whole = omni.generate([{"speak": words()}, {"speak": iter("ab")}], on_error="return")
    assert (failed.error_type, failed.error, whole.error) == ("Broken", "429 slow down", None)
    error = SystemExit(3)
    with pytest.raises(InputError, match="ended with SystemExit"):
        omni.generate({"speak": words()})
    wait_until(lambda: is_idle(omni))


@pytest.mark.parametrize(
    ("piece", "problem"),
    [(None, "not NoneType"), (b"two", "not bytes"), ("\ud83d", "not valid Unicode")],
)
def test_a_bad_piece_is_named_and_nothing_more_is_read(omni, piece, problem):
    pieces = iter(["one ", piece, "three"])
    with pytest.raises(InputError, match=f"prompt 0: each piece of 'speak' .*{problem}"):
        omni.generate({"speak": pieces})
    assert list(pieces) == ["three"]


def test_closing_the_stream_closes_a_generator_but_not_a_file(omni):
    closed, file = threading.Event(), io.StringIO("word\n" * 10**6)

    def words():
        try:
            yield from itertools.repeat("word ")
        finally:
            closed.set()

    for source in (generator := words(), file):
        stream = omni.stream({"speak": source})
        next(stream)
        stream.close()
    assert closed.wait(60) and not list(generator)
    wait_until(lambda: is_idle(omni) and "feeder" not in {t.name for t in threading.enumerate()})
    assert file.read(5) == "word\n"


def test_a_timeout_ends_the_wait_for_an_iterator(omni):
    never = threading.Event()
    with pytest.raises(RequestTimeoutError):
        omni.generate({"speak": iter(never.wait, True), "timeout": 0.05})
    never.set()


def test_async_omni_takes_both_kinds_and_cancels_one_that_waits(omni):
    async def words(then=None):
        try:
            for word in ("one ", "three "):
                yield word
            if then:
                await then()
        finally:
            closed.set()

    async def fail():
        raise Broken(500, "gone")

    async def spoken(source):
        return audio_of([delta async for delta in omni.waiting.generate({"speak": source})])

    async def main():
        for source in (words(), iter(["one ", "three"])):
            np.testing.assert_array_equal(await spoken(source), expected_audio("one three"))
        with pytest.raises(Broken):
            await spoken(words(fail))
        closed.clear()
        stream = omni.waiting.generate({"speak": words(asyncio.Event().wait)})
        await anext(stream)
        await stream.aclose()
        await asyncio.wait_for(closed.wait(), 60)

    closed = asyncio.Event()
    asyncio.run(main())
    wait_until(lambda: is_idle(omni.waiting))
    with pytest.raises(InputError, match="needs AsyncOmni"):
        omni.generate({"speak": words()})


def test_a_first_stage_that_knows_only_whole_texts_gets_the_pieces_joined():
    with Omni(deploy_config=TOY, stage_0_class="toy_stages:Reader", executor="inline") as omni:
        (speech,) = omni.generate({"speak": iter("one three " * 10)})
        np.testing.assert_array_equal(speech.audio, expected_audio("one three " * 10))
        with pytest.raises(InputError, match="no text to speak"):
            omni.generate({"speak": iter(" ")})
        with pytest.raises(InputError, match="only once it has all of the text"):
            omni.generate({"speak": itertools.repeat("word " * 1000)})


def test_on_ray_a_killed_first_stage_costs_a_pause(shared_ray):
    words, goes_on = [f"{'a' * (1 + index % 7)} " for index in range(40)], threading.Event()

    def source():
        yield from words[:20]
        goes_on.wait()
        yield from words[20:]

    with Omni(**FED, **NARROW, stage_1_process="p", stage_2_process="p") as omni:
        stream = omni.stream({"speak": source()})
        deltas = list(itertools.islice(stream, 10))
        os.kill(omni.status()["stages"][0]["replicas"][0]["pid"], signal.SIGKILL)
        goes_on.set()
        deltas += stream
    np.testing.assert_array_equal(audio_of(deltas), expected_audio("".join(words)))
    assert len([mark for delta in deltas for mark in delta.marks]) == len(words)
