"""A chat goes back to the replica that has it, and each replica's own settings count."""

import queue
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import TOY
from media_files import muxed, picture, sweep
from simulation import Simulation
from toy_stages import Writer

from omni_runtime import SamplingParams
from omni_runtime.coordinator import Coordinator, Ticket
from omni_runtime.deploy.loader import load_deploy_config
from omni_runtime.deploy.placement import plan_workers
from omni_runtime.request.prompts import parse_prompt


def submit(simulation, *texts, salt=""):
    """A chat with a system prompt. Returns the replica that it went to."""
    messages = [{"role": "system", "content": "Be kind."}]
    messages += [{"role": "user", "content": text} for text in texts]
    prompt = parse_prompt({"messages": messages}).prompt
    reply = simulation.submit([1], 3, ["text"], messages=prompt.messages, cache_salt=salt)
    return reply.ticket.attempts[0].hop.replica


@pytest.fixture
def simulation():
    """Replica 1 has had the chat "b", and replica 0 would win a tie."""
    simulation = Simulation(stage_0_num_replicas=2)
    assert [submit(simulation, text) for text in "ab"] == [0, 1]
    simulation.settle(ticks=1)
    return simulation


def test_each_turn_goes_to_the_replica_of_the_one_before(simulation):
    for length in range(1, 30):
        assert submit(simulation, "b", *"x" * length) == 1
        simulation.settle(ticks=1)
    assert submit(simulation, "b", "x", salt="a stranger") == 0


def test_a_shared_system_prompt_or_a_repeated_question_draws_no_one(simulation):
    assert [submit(simulation, text) for text in "cdbbbb"] == [0, 1] * 3


def test_a_chat_leaves_a_replica_that_is_much_busier_and_then_stays_away(simulation):
    assert [submit(simulation, "b", text) for text in "wxyz"] == [1, 1, 1, 0]
    simulation.settle(ticks=1)
    assert submit(simulation, "b", "z", "z") == 0
    simulation.settle(ticks=1)
    assert 40 <= sum(submit(simulation, "b", "w", str(n)) for n in range(100)) <= 60


def test_a_restarted_replica_has_no_chat(simulation):
    simulation.kill((0, 1))
    simulation.settle(ticks=1)
    assert submit(simulation, "b", "x") == 0


class Hearer(Writer):
    class Settings(Writer.Settings):
        mm_processor_kwargs: dict = {}  # noqa: RUF012 (pydantic copies it)


@pytest.mark.parametrize("device", ["cpu", "cuda", "a card that cannot be used"])
def test_a_videos_sound_is_kept_by_the_setting_of_the_device_in_use(write_yaml, device):
    patch = "{stages: [{stage_id: 0, mm_processor_kwargs: {use_audio_in_video: true}}]}"
    file = write_yaml(f"base_config: {TOY}\nplatforms: {{cuda: {patch}}}")
    config = load_deploy_config(file, {"stage_0_class": f"{__name__}:Hearer"})
    (plan,) = plan_workers(config, config.stages[:1], num_gpus=device != "cpu")
    sent = queue.SimpleQueue()
    coordinator = Coordinator(
        config, [plan], SimpleNamespace(send=lambda _, batch: sent.put(batch))
    )
    coordinator.on_start(plan if device == "cuda" else replace(plan, memory_shares={}), "node")
    video = muxed("mp4", frames=[picture()], samples=sweep(48000, 0.1))
    prompt = {"prompt": "", "multi_modal_data": {"video": video}, "modalities": ["text"]}
    coordinator.submit(Ticket("r", 0, print), parse_prompt(prompt), [SamplingParams()])
    (opening,) = sent.get(timeout=10)
    assert (opening.prompt.media["video"][0].audio is not None) == (device == "cuda")


def test_a_call_stays_on_its_replica_however_busy_that_is(simulation):
    def in_call():
        ticket = Ticket("call", 0, lambda *_: None, conversation="call")
        prompt = replace(parse_prompt({"prompt_token_ids": [1]}), modalities=["text"])
        simulation.coordinator.submit(ticket, prompt, [SamplingParams(max_tokens=3)] * 3)
        return ticket.attempts[0].hop.replica

    assert in_call() == 0
    simulation.settle(ticks=1)
    assert [in_call() for _ in range(6)] == [0] * 6
