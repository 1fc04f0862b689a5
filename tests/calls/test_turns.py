"""When a call replies, and what it then knows."""

import pytest
from call_simulation import NOISE, WORD_S, World

from omni_runtime.calls.conversation import Room
from omni_runtime.calls.items import Item, Part
from omni_runtime.calls.machine import CallMachine

HEARS = Room(images=4, clips=128)


def kinds(world):
    shown = ("speech_started", "speech_stopped", "heard", "reply_started", "reply_ended", "error")
    return [event.finish_reason or event.type for event in world.of_type(*shown)]


def test_a_turn_is_heard_and_answered():
    world = World(system="Be brief.")
    world.be_silent(1.024)
    words = world.speak(3)
    world.be_silent(2)
    assert kinds(world) == ["speech_started", "speech_stopped", "heard", "reply_started", "stop"]
    (heard,), (request,) = world.of_type("heard"), world.replies
    # The padding is whole frames, and the end has the silence after which the turn is judged.
    assert (heard.text, heard.start_ms, heard.end_ms) == (words, 704, 1024 + 960 + 192)
    assert request.chat == [("system", "Be brief."), ("user", words)]
    delay = world.of_type("audio")[0].delay_ms
    assert list(delay) == ["pause", "hearing", "thinker", "speech", "turn", "total"]
    assert sum(delay.values()) == pytest.approx(2 * delay["total"], abs=0.5)


def test_the_reply_is_made_during_the_silence_and_shown_after_it():
    world = World(turn_detection={"type": "server_vad", "silence_duration_ms": 960})
    world.step_s = 0.01
    world.speak(3)
    world.be_silent(0.928)
    assert len(world.replies) == 1 and not world.live
    assert kinds(world) == ["speech_started"] and not world.of_type("text", "audio")
    world.be_silent(0.032)
    assert kinds(world)[-1] == "stop" and len(world.replies) == 1


def test_a_held_reply_leaves_no_trace_if_the_caller_goes_on():
    world = World(turn_detection={"type": "server_vad", "silence_duration_ms": 960})
    world.step_s, world.calls_tool = 0.01, True
    first = world.speak(3)
    world.be_silent(0.8)
    world.calls_tool = False
    second = world.speak(2)
    world.be_silent(2)
    assert [request.chat for request in world.replies] == [
        [("user", first)],
        [("user", f"{first} {second}")],
    ]
    assert not world.of_type("tool_call")
    assert all(event.text.strip().startswith("r2.") for event in world.of_type("text"))
    assert [item.role for item in world.machine.conversation.all()] == ["user", "assistant"]


@pytest.mark.parametrize(
    ("rules", "verdict", "silence_ms"),
    [
        ("semantic_vad", True, 192),
        ("semantic_vad", False, 4000),
        ({"eagerness": "high"}, False, 2016),
        ("semantic_vad", None, 512),
        ("server_vad", True, 512),
    ],
)
def test_the_silence_that_ends_a_turn(rules, verdict, silence_ms):
    world = World(turn_detection=rules)
    world.verdicts.append(verdict)
    world.speak(1)
    world.be_silent(5)
    assert [event.end_ms for event in world.of_type("speech_stopped")] == [320 + silence_ms]


def test_a_long_turn_is_heard_and_read_while_it_goes_on():
    world = World()
    world.verdicts.append(False)
    first = world.speak(10)
    world.be_silent(0.6)
    second = world.speak(3)
    assert world.requests[-1].chat == [("user", first)] and not world.requests[-1].is_reply
    world.be_silent(2)
    last_hearing = [request for request in world.requests if "transcribe" in request.prompt][-1]
    assert len(last_hearing.prompt["transcribe"].samples) < 1.6 * 16_000
    assert world.of_type("heard")[0].text == f"{first} {second}"


@pytest.mark.parametrize("lead_s", [0, 0.128])
def test_a_phrase_is_told_once_it_is_sure_though_no_more_sound_comes(lead_s):
    world = World(turn_detection=None, tells_phrases=True)
    world.be_silent(lead_s)
    words = world.speak(10)
    world.step_s = 0.001
    world.be_silent(0.192)
    assert not world.of_type("phrase")
    world.be_silent(0.032)
    assert [event.text for event in world.of_type("phrase")] == [words]


def test_a_model_that_hears_gets_the_sound_and_waits_for_no_transcript():
    world = World(room=HEARS)
    world.speak(2)
    world.be_silent(0.1)
    (request,) = world.replies
    assert [part["type"] for part in request.prompt["messages"][0]["content"]] == ["audio"]
    world.be_silent(2)
    assert world.replies == [request] and world.of_type("heard")[0].text == "w1 w2"


def test_a_click_starts_no_reply_and_stops_none():
    world = World()
    world.reply_words = 40
    world.send([NOISE] * 4)
    world.be_silent(1)
    assert not world.events
    world.speak(2)
    world.be_silent(1)
    world.send([NOISE] * 4)
    world.be_silent(6)
    assert kinds(world) == ["speech_started", "speech_stopped", "heard", "reply_started", "stop"]


def test_a_noise_without_words_asks_nothing_and_loses_no_question():
    world = World()
    world.send([NOISE] * 10)
    world.be_silent(1)
    assert not world.of_type("reply_started")
    world.step_s = 0.5
    words = world.speak(2)
    world.be_silent(0.25)
    world.send([NOISE] * 10)
    world.be_silent(15)
    assert kinds(world)[-1] == "stop" and world.replies[-1].chat == [("user", words)]


@pytest.mark.parametrize("clips", [0, 128])
@pytest.mark.parametrize("live", [True, False])
def test_a_cough_starts_no_reply_and_stops_none(clips, live):
    world = World(room=Room(4, clips))
    world.reply_words, world.invents = 40, "Thank you."
    for words in (0, 2, 0):
        world.speak(words, live)
        world.be_silent(1, live)
        world.send([NOISE] * 15, live, is_voice=False)
        world.be_silent(1, live)
    world.be_silent(10)
    steps = ["speech_started", "speech_stopped", "heard", "reply_started", "stop"]
    assert sorted(kinds(world)) == sorted(steps)


@pytest.mark.parametrize("clips", [0, 128])
@pytest.mark.parametrize("live", [True, False])
def test_a_whisper_is_a_turn_once_its_words_are_known(clips, live):
    world = World(turn_detection="server_vad", room=Room(4, clips))
    world.reply_words, world.step_s = 40, 0.4
    said = []
    for _ in range(2):
        said.append(world.speak(1, live, is_voice=False))
        world.be_silent(3, live)
    world.wait(100)
    assert [event.text for event in world.of_type("heard")] == said
    assert [event.finish_reason for event in world.of_type("reply_ended")] == [
        "interrupted",
        "stop",
    ]


def test_a_turn_in_doubt_ends_though_the_caller_sends_no_more():
    world = World(turn_detection="server_vad")
    world.step_s = 2
    words = world.speak(1, is_voice=False)
    world.be_silent(0.55)
    assert not world.events
    world.wait(100)
    assert kinds(world)[-1] == "stop" and world.replies[-1].chat == [("user", words)]


def barge_in(world):
    world.reply_words = 40
    world.speak(2)
    while not world.of_type("audio"):
        world.be_silent(0.032)
    world.be_silent(0.96)
    world.speak(1)


def test_speech_stops_the_reply_and_the_model_keeps_what_was_played():
    barge_in(world := World())
    assert kinds(world)[-2:] == ["speech_started", "interrupted"]
    world.be_silent(1)
    assert world.replies[-1].chat[1] == ("assistant", "r1.0 r1.1 r1.2 r1.3")  # In 1.12 s.


@pytest.mark.parametrize("words", [0, 2, 6])
def test_the_listener_knows_best_what_was_played(words):
    barge_in(world := World())
    world.do(CallMachine.interrupt, 1000 * WORD_S * (words + 0.5))
    world.be_silent(1)
    heard = " ".join(f"r1.{index}" for index in range(words))
    expected = [("user", "w1 w2"), ("assistant", heard), ("user", "w3")]
    assert world.replies[-1].chat == (expected if words else [("user", "w1 w2 w3")])


def test_a_late_word_of_what_was_played_spares_the_next_reply():
    barge_in(world := World())
    while len(world.of_type("reply_started")) < 2:
        world.be_silent(0.032)
    world.do(CallMachine.interrupt, 1000 * WORD_S, 0)
    world.be_silent(8)
    assert kinds(world)[-1] == "stop" and world.replies[-1].chat[1] == ("assistant", "r1.0")


def test_without_interruptions_the_next_reply_waits():
    barge_in(world := World(turn_detection={"interrupt_response": False}))
    world.be_silent(12)
    assert [event.finish_reason for event in world.of_type("reply_ended")] == ["stop", "stop"]
    assert [role for role, _ in world.replies[-1].chat] == ["user", "assistant", "user"]


@pytest.mark.parametrize("seed", range(5))
def test_a_recording_sent_at_once_leaves_each_reply_its_pause(seed):
    world = World(seed)
    for silence_s in (4, 1.2, 1):
        world.speak(2, live=False)
        world.be_silent(silence_s, live=False)
    world.do(CallMachine.end_input, world.clock)
    world.wait(60)
    assert world.machine.is_over
    first, second = (text for role, text in world.replies[-1].chat if role == "assistant")
    assert (len(first.split()), len(second.split())) == (8, 4)


def test_push_to_talk_replies_only_when_told_and_has_begun_by_then():
    world = World(turn_detection=None)
    words = world.speak(2)
    world.be_silent(3)
    assert not world.events
    world.do(CallMachine.commit)
    world.do(CallMachine.respond)
    assert kinds(world) == ["heard", "reply_started", "stop"]
    assert [request.chat for request in world.replies] == [[("user", words)]]
    world.do(CallMachine.commit)
    assert world.events[-1].error.code == "input_audio_buffer_commit_empty"


def test_the_model_goes_on_when_each_tool_has_answered():
    world = World()
    world.calls_tool = True
    world.speak(1)
    world.be_silent(3)
    first, second = (event.call_id for event in world.of_type("tool_call"))
    world.do(CallMachine.give_result, second, "two")
    assert len(world.replies) == 1
    world.do(CallMachine.give_result, first, "one")
    _, called, *results = world.replies[-1].prompt["messages"]
    assert {call["id"] for call in called["tool_calls"]} == {first, second}
    assert called["content"][0]["text"].startswith("r1.0 ")
    assert {m["tool_call_id"]: m["content"][0]["text"] for m in results} == {
        first: "one",
        second: "two",
    }
    world.do(CallMachine.give_result, "call_other", "three")
    assert world.events[-1].error.code == "invalid_tool_call_id"


def test_a_result_that_comes_turns_later_is_answered():
    world = World()
    world.calls_tool = True
    world.speak(1)
    world.be_silent(3)
    world.calls_tool = False
    world.speak(1)
    world.be_silent(3)
    assert world.replies[-1].chat[2] == ("tool", "(no result yet)")
    world.do(CallMachine.give_result, world.of_type("tool_call")[0].call_id, "at last")
    assert world.replies[-1].chat[-1] == ("tool", "at last")


def test_a_caller_who_stays_silent_is_asked_again_after_the_reply_has_played():
    world = World(turn_detection={"type": "server_vad", "idle_timeout_ms": 1000})
    world.speak(1)
    world.be_silent(4.5)
    (idle,) = world.of_type("idle")
    assert idle.start_ms >= 320 + 512 + 2000 and 1000 <= idle.end_ms - idle.start_ms < 1033
    assert world.replies[-1].chat[-1] == ("user", "(silence)")


@pytest.mark.parametrize("room", [Room(4, 0, tokens=200), Room(4, 0, history_tokens=400)])
def test_a_full_context_drops_old_turns_in_blocks(room):
    world = World(system="Be brief.", room=room)
    for _ in range(60):
        words = world.speak(2)
        world.be_silent(3)
        assert world.replies[-1].chat[-1] == ("user", words)
    assert [event.finish_reason for event in world.of_type("reply_ended")] == ["stop"] * 60
    openings = {tuple(request.chat[:2]) for request in world.replies}
    assert 4 < len(openings) < 12
    assert all(
        (system, role) == (("system", "Be brief."), "user") for system, (role, _) in openings
    )


def test_an_item_that_cannot_fit_fails_one_reply_and_not_the_call():
    world = World(room=Room(4, 0, tokens=100))
    world.do(CallMachine.say, [Part("text", "word " * 200)], world.clock)
    world.be_silent(1)
    world.speak(1)
    world.be_silent(3)
    assert [event.finish_reason for event in world.of_type("reply_ended")] == ["error", "stop"]


def test_the_newest_pictures_are_shown_and_read_while_the_caller_speaks():
    world = World()
    for number in range(9):
        world.do(
            CallMachine.add_item, Item(f"frame{number}", parts=(Part("image", media=[number]),))
        )
    assert not world.requests
    world.speak(1)
    (reading,) = world.requests
    assert [part["image"] for part in reading.prompt["messages"][0]["content"]] == [
        [5],
        [6],
        [7],
        [8],
    ]


def test_an_aside_adds_nothing_to_the_conversation():
    world = World()
    world.do(CallMachine.respond, None, True, [Item("own", parts=(Part("text", "sum up"),))])
    world.do(CallMachine.respond)
    world.do(CallMachine.respond)
    assert world.events[-1].error.code == "conversation_already_has_active_response"
    world.wait(5)
    assert world.replies[0].chat == [("user", "sum up")]
    assert [item.words[:4] for item in world.machine.conversation.all()] == ["r2.0"]


def test_an_endless_turn_is_cut_and_no_word_is_lost():
    world = World()
    words = world.speak(400)
    world.be_silent(3)
    heard = [event.text for event in world.of_type("heard")]
    assert len(heard) == 2 and " ".join(heard) == words
    assert world.replies[-1].chat[-1][1].endswith("w400") and kinds(world)[-1] == "stop"
