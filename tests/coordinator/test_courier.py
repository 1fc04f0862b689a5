"""A large prompt on its way to a stage holds up no other request."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TOY, live_counts, wait_until

from omni_runtime import InputError, Omni
from omni_runtime.hosts.inline import InlineHost
from omni_runtime.wire.messages import Abort, Check, Lost, Open

PIXELS, CLIP = np.zeros((200, 200, 3), np.uint8), (np.zeros(30_000, np.float32), 16_000)
LARGE = {
    "image": {"prompt": "large", "multi_modal_data": {"image": PIXELS}},
    "voice": {"prompt": "large", "voice": CLIP},
    "text": {"prompt": "large" + " " * 100_000},
}


@pytest.fixture
def rig(monkeypatch):
    """The send of each large prompt shows in `stuck`, and waits for `go`."""
    rig = SimpleNamespace(stuck=queue.SimpleQueue(), go=threading.Semaphore(0), sent=[], error=None)
    real = InlineHost.send

    def send(host, address, messages):
        for message in messages:
            if isinstance(message, Open) and message.prompt and "large" in message.prompt.text:
                rig.stuck.put(message)
                assert rig.go.acquire(timeout=20)
                if rig.error:
                    raise rig.error
        rig.sent += [message for message in messages if isinstance(message, Open | Check | Abort)]
        real(host, address, messages)

    monkeypatch.setattr(InlineHost, "send", send)
    with Omni(deploy_config=TOY, executor="inline") as rig.omni, ThreadPoolExecutor() as rig.pool:
        rig.ask = lambda prompt: rig.pool.submit(rig.omni.generate, prompt, use_tqdm=False)
        yield rig


@pytest.mark.parametrize("kind", LARGE)
def test_other_requests_go_on_while_it_is_sent_and_while_it_is_sent_again(rig, kind):
    large = rig.ask(LARGE[kind])
    rig.omni._coordinator.on_messages([Lost(rig.stuck.get(timeout=10).attempt_id)])
    assert rig.ask("a b").result(10)[0].text == "a b "
    rig.go.release()
    rig.stuck.get(timeout=10)
    assert rig.ask("c d").result(10)[0].text == "c d "
    rig.go.release()
    assert large.result(10)[0].text == "large "


def test_its_checks_and_its_abort_follow_it_and_one_that_still_waits_is_not_sent(rig):
    first = rig.ask(LARGE["text"])
    opening = rig.stuck.get(timeout=10)
    second = rig.ask(LARGE["text"])
    wait_until(lambda: rig.omni.status()["requests"]["running"] == 2)
    for _ in range(2):
        rig.omni._coordinator.tick()
    rig.omni.abort([ticket.request_id for ticket in rig.omni._coordinator._admitted])
    for reply in (first, second):
        assert reply.result(10)[0].outputs[0].finish_reason == "abort"
    rig.go.release()
    wait_until(lambda: not rig.omni._coordinator._courier._behind)
    wait_until(lambda: live_counts(rig.omni.status()) == [0, 0, 0])
    own = [type(message) for message in rig.sent if message.attempt_id == opening.attempt_id]
    assert (own[:2], own[-1]) == ([Open, Check], Abort)
    assert rig.stuck.empty()


def test_a_send_that_fails_ends_its_request(rig):
    rig.error = TypeError("it cannot be packed")
    rig.go.release()
    with pytest.raises(InputError, match="cannot be packed"):
        rig.ask(LARGE["image"]).result(10)
