"""What comes while something else is under way: no question, result or word may be lost."""

import pytest
from call_simulation import NOISE, World

from omni_runtime.calls.conversation import MOST_ITEMS, Room
from omni_runtime.calls.items import Item, Part
from omni_runtime.calls.machine import CallMachine


def show_picture(world):
    world.do(CallMachine.say, [Part("image", media=[world.clock])], world.clock)


def type_text(world, text):
    world.do(CallMachine.say, [Part("text", text)], world.clock)


def call_tools(world):
    """Returns the ids of the two calls."""
    world.calls_tool = True
    world.speak(1)
    world.be_silent(3)
    world.calls_tool = False
    world.do(CallMachine.reader_went_on)
    return [event.call_id for event in world.of_type("tool_call")]


def reasons(world):
    return [event.finish_reason for event in world.of_type("reply_ended")]


@pytest.mark.parametrize("rules", [None, {"type": "server_vad", "interrupt_response": False}])
def test_a_turn_that_ends_before_the_last_reply_shows_anything_gets_its_own(rules):
    world = World(turn_detection=rules, room=Room(4, clips=128))
    world.step_s = 20
    for _ in range(2):
        world.speak(1)
        world.be_silent(0.6)
        if rules is None:
            world.do(CallMachine.commit_and_reply, world.clock)
    assert not world.of_type("text")
    world.wait(5000)
    assert [event.turn for event in world.of_type("reply_ended")] == [0, 1]
    assert [role for role, _ in world.replies[-1].chat] == ["user", "assistant", "user"]


def test_a_result_that_comes_as_another_reply_begins_is_answered():
    first, _ = call_tools(world := World())
    type_text(world, "meanwhile")
    world.do(CallMachine.give_result, first, "at last")
    world.wait(10)
    assert world.replies[-1].chat[-1] == ("tool", "at last")
    assert reasons(world) == ["tool_calls", "stop", "stop"]


def test_a_result_is_shown_though_its_call_was_forgotten():
    first, _ = call_tools(world := World(room=Room(4, 0, history_tokens=100)))
    for _ in range(8):
        type_text(world, "meanwhile")
        world.wait(5)
    assert "tool" not in dict(world.replies[-1].chat)
    world.do(CallMachine.give_result, first, "at last")
    assert world.replies[-1].chat[-1] == ("tool", "at last")


@pytest.mark.parametrize("pictures", [0, 1])
def test_a_long_result_does_not_push_out_its_question(pictures):
    calls = call_tools(world := World(room=Room(4, 0, history_tokens=400)))
    for call_id in calls:
        for _ in range(pictures):
            show_picture(world)
        assert len(world.replies) == 1
        world.do(CallMachine.give_result, call_id, "word " * 400)
    assert world.replies[1].chat[0] == ("user", "w1")


def test_a_camera_does_not_push_out_the_turns():
    world = World(room=Room(4, 0, history_tokens=2048))
    type_text(world, "first")
    world.wait(5)
    for _ in range(MOST_ITEMS):
        show_picture(world)
    type_text(world, "second")
    assert world.replies[-1].chat[0] == ("user", "first")
    assert world.replies[-1].chat[-1] == ("user", "[image] " * 4 + "second")


def test_a_noise_asks_nothing_about_a_picture():
    show_picture(world := World())
    world.send([NOISE] * 10)
    world.be_silent(3)
    assert world.of_type("heard") and not world.of_type("reply_started")


def test_the_delay_of_a_typed_turn_is_not_counted_from_a_noise_before_it():
    world = World()
    world.send([NOISE] * 10)
    world.be_silent(30)
    type_text(world, "hello")
    world.wait(5)
    assert world.of_type("reply_ended")[0].delay_ms["total"] <= 1000 * 4 * world.step_s


def test_text_that_is_typed_while_the_caller_speaks_joins_their_turn():
    world = World()
    world.speak(1)
    type_text(world, "typed")
    world.be_silent(3)
    assert world.replies[-1].chat == [("user", "typed w1")]
    shown = world.of_type("speech_started", "speech_stopped", "heard", "reply_ended")
    assert [event.turn for event in shown] == [0] * 4


@pytest.mark.parametrize("clips", [0, 128])
@pytest.mark.parametrize("silence_s", [0, 0.1])
@pytest.mark.parametrize("value", [NOISE, 7])
def test_a_sound_in_doubt_at_the_end_of_the_input_needs_words_too(clips, silence_s, value):
    world = World(room=Room(4, clips))
    world.invents = "Thank you."
    world.send([value] * 15, live=False, is_voice=False)
    world.be_silent(silence_s, live=False)
    world.do(CallMachine.end_input, world.clock)
    assert not world.machine.is_over
    world.wait(10)
    assert world.machine.is_over and not world.live
    shown = [event.text for event in world.of_type("heard")] + reasons(world)
    assert shown == ([] if value == NOISE else ["w7", "stop"])


def test_speech_just_after_a_cough_keeps_its_padding():
    world = World()
    world.send([NOISE] * 30, is_voice=False)
    while not world.requests or world.live:
        world.be_silent(0.032)
    onset_ms = 1000 * (world.clock - 100)
    world.speak(1)
    (started,) = world.of_type("speech_started")
    assert 300 <= onset_ms - started.start_ms < 333


def test_the_call_waits_for_a_reader_who_is_two_tool_calls_behind():
    world = World()
    world.calls_tool = True
    for text in ("one", "two"):
        type_text(world, text)
        world.wait(5)
    world.do(CallMachine.end_input, world.clock)
    for _ in range(2):
        assert not world.machine.is_over
        world.do(CallMachine.reader_went_on)
    assert world.machine.is_over


def test_a_replys_own_input_cannot_have_a_result_without_its_call():
    world, call = World(), Item("call", "tool_call", "assistant", call_id="c", name="look")
    result = Item("result", "tool_result", call_id="c", text="blue")
    world.do(CallMachine.respond, None, True, [result])
    assert [event.error.code for event in world.events] == ["invalid_tool_call_id"]
    world.do(CallMachine.respond, None, True, [call, result])
    assert world.replies[-1].chat[-1] == ("tool", "blue")
