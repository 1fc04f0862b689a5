"""Which chunks wait for company on their way to the caller."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from omni_runtime import SamplingParams
from omni_runtime.stage import Chunk
from omni_runtime.wire.mailbox import Mailbox
from omni_runtime.wire.messages import Hop, Open, Route
from omni_runtime.wire.outbox import Outbox
from omni_runtime.worker.attempt import Attempt, KeptByAll


def test_an_urgent_item_takes_the_waiting_ones_with_it():
    mailbox = Mailbox()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            taken = pool.submit(mailbox.take, 120)
            mailbox.put("first", 120)
            assert not wait([taken], 0.05).done
            mailbox.put("second", 0)
            assert taken.result(60) == ["first", "second"]


def test_an_item_leaves_after_its_interval_or_at_the_timeout():
    mailbox = Mailbox()
    assert mailbox.take(0.01) == []
    for interval_s, timeout in ((0.01, 3600), (3600, 0.01)):
        mailbox.put("item", interval_s)
        assert mailbox.take(timeout) == ["item"]


@pytest.mark.parametrize(("is_streamed", "interval_s"), [(True, 0.05), (False, 0.4)])
def test_only_the_middle_of_a_text_waits(is_streamed, interval_s):
    sent, hop = [], Hop(1, 0, 0, None, True, False, 64, SamplingParams())
    outbox = Outbox(lambda _, messages: sent.extend(messages), pytest.fail)
    run = Attempt(Open(1, Route("r", 1, [hop], is_streamed=is_streamed)), outbox, True, KeptByAll())
    parts = [{}, {"text": "a"}, {"text": "b"}, {"audio": np.zeros(4)}, {"finish_reason": "stop"}]
    for part in parts:
        run.emit(Chunk("1", **part), 0)
    outbox.flush()
    assert [message.interval_s for message in sent] == [0, 0, interval_s, 0, 0]
