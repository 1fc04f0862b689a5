"""Seeded runs of a call through any order of speech, commands, late answers and failures."""

import re
from collections import Counter
from dataclasses import replace

import pytest
from call_simulation import NOISE, World

from omni_runtime.calls.conversation import MOST_ITEMS, Room
from omni_runtime.calls.items import Item, Part
from omni_runtime.calls.machine import CallMachine
from omni_runtime.calls.settings import read_turn_detection
from omni_runtime.request.media_keys import bytes_in

RULES = ["semantic_vad", "server_vad", {"interrupt_response": False}, None]


def act_at_random(world, said):
    choose, machine = world.random.choice, world.machine
    item_id = choose([*(item.id for item in machine.conversation.all()), "unknown"])
    call_id = choose([*(event.call_id for event in world.of_type("tool_call")), "unknown"])
    live, is_voice = world.random.random() < 0.7, world.random.random() < 0.7
    world.calls_tool = world.random.random() < 0.3
    world.verdicts.append(choose([True, True, False, None]))
    settings = replace(machine.settings, turn_detection=read_turn_detection(choose(RULES)))
    actions = [
        *[lambda: said.extend(world.speak(choose([1, 2, 10]), live, is_voice).split())] * 5,
        *[lambda: world.be_silent(choose([0.05, 0.15, 0.3, 0.6, 2]), live)] * 7,
        lambda: world.send([NOISE] * choose([1, 4, 12]), live, is_voice),
        lambda: world.wait(choose([0.1, 2])),
        lambda: world.do(CallMachine.commit_and_reply, world.clock),
        lambda: world.do(CallMachine.interrupt, choose([None, 0, 300, 10**6])),
        lambda: world.do(CallMachine.give_result, call_id, "done"),
        lambda: world.do(CallMachine.say, [Part("text", "typed")], world.clock),
        lambda: world.do(
            CallMachine.respond, None, choose([True, False]), choose([None, [item_id]])
        ),
        lambda: world.do(CallMachine.cancel),
        lambda: world.do(CallMachine.truncate, item_id, 400),
        lambda: world.do(CallMachine.delete_item, item_id),
        lambda: world.do(CallMachine.add_item, Item(world.new_id("own")), item_id),
        lambda: world.do(CallMachine.update, settings),
    ]
    choose(actions)()
    machine.reader_went_on()


def check_order(events):
    started, ended, items = set(), set(), set()
    for event in events:
        if event.type == "reply_started":
            assert event.reply_id not in started
            started.add(event.reply_id)
        elif event.reply_id:
            assert event.reply_id in started - ended
            ended |= {event.reply_id} if event.type == "reply_ended" else set()
        if event.type == "item_added":
            assert event.item_id not in items and event.previous_id in {None, *items}
            items.add(event.item_id)
        elif event.type in ("text", "audio", "tool_call", "heard"):
            assert event.item_id in items
    edges = [event.type for event in events if event.type.startswith("speech_")]
    assert edges == ["speech_started", "speech_stopped"] * (len(edges) // 2)
    assert started == ended


@pytest.mark.parametrize("seed", range(60))
def test_each_reply_ends_once_and_each_word_is_heard_once(seed):
    room = Room(4, clips=128 * (seed % 3 == 0), tokens=[60, 10**6][seed % 5 > 0])
    world, said = World(seed, RULES[seed % 4], room), []
    world.step_s = world.random.choice([0.005, 0.05, 0.3])
    world.failure_rate = 0.2 * (seed % 7 == 0)
    for _ in range(60):
        act_at_random(world, said)
    world.do(CallMachine.end_input, world.clock)
    for _ in range(100):
        world.wait(10)
        world.machine.reader_went_on()
        world.do(CallMachine.advance)
    assert world.machine.is_over and not world.live
    check_order(world.events)
    if not world.failure_rate:
        assert " ".join(event.text for event in world.of_type("heard")).split() == said
    shown = Counter(event.text.strip() for event in world.of_type("text"))
    known = {w for request in world.replies for _, text in request.chat for w in text.split()}
    assert {word for word in known if re.match(r"r\d", word)} <= shown.keys()
    assert max(shown.values(), default=1) == 1


@pytest.mark.parametrize("clips", [0, 128])
def test_the_prompt_and_the_media_of_a_long_call_stop_growing(clips):
    world, lengths, held = World(room=Room(4, clips, history_tokens=400)), [], []
    world.reply_words, world.step_s = 2, 0.001
    for _ in range(200):
        world.speak(1)
        world.be_silent(0.3)
        lengths.append(len(world.replies[-1].prompt["messages"]))
        parts = [part for item in world.machine.conversation.all() for part in item.parts]
        held.append(sum(bytes_in(part.media) for part in parts))
    assert max(lengths[100:]) <= max(lengths[:100]) < 100
    assert 0 < max(held[100:]) <= max(held[:100])


def test_the_oldest_of_too_many_items_is_deleted_with_a_word():
    world = World()
    world.do(CallMachine.add_item, Item("rules", role="system", parts=(Part("text", "Be brief."),)))
    for number in range(MOST_ITEMS):
        world.machine.add_item(Item(f"item{number}"))
    world.machine.advance()
    assert [event.item_id for event in world.of_type("item_deleted")] == ["item0"]
