"""Sends large prompts from a thread of its own, as packing one would stall every other stream."""

import threading
from collections.abc import Callable
from functools import partial

from ..profiling.timeline import Recorder
from ..request.media_keys import bytes_in
from ..wire.messages import Abort, Address, Check, Keep, Message, Numbered, Open
from ..wire.outbox import Outbox
from ..worker.thread_pool import ThreadPool

_LARGE_BYTES = 2**16


class Courier:
    """An attempt's messages keep their order. Those of other attempts pass a large one.

    `do` runs an action under the coordinator's lock, which `put` and `flush` need.
    """

    def __init__(
        self,
        send: Callable[[Address, list[Message]], None],
        on_unsendable: Callable[..., None],
        do: Callable[..., None],
        recorder: Recorder,
    ) -> None:
        self._do, self._recorder = do, recorder
        self._small, self._large = Outbox(send, on_unsendable), Outbox(send, on_unsendable)
        self._behind: dict[int, list[Message]] = {}
        """For each attempt whose `Open` is under way, what is to follow it."""
        self._thread, self._sending = ThreadPool("courier", 1), threading.RLock()
        self._is_closed = False
        self.media_bytes = 0

    def put(self, address: Address, message: Open | Numbered | Check | Abort | Keep) -> None:
        if isinstance(message, Open):
            text_bytes, media_bytes = _sizes(message)
            self.media_bytes += media_bytes
            if text_bytes + media_bytes > _LARGE_BYTES:
                self._behind[message.attempt_id] = []
                self._thread.submit(partial(self._carry, address, message))
                return
        if not isinstance(message, Keep) and message.attempt_id in self._behind:
            self._behind[message.attempt_id].append(message)
        else:
            self._small.put(address, message)

    def flush(self) -> None:
        self._small.flush()

    def _carry(self, address: Address, opening: Open) -> None:
        is_aborted = Abort(opening.attempt_id) in self._behind[opening.attempt_id]
        with self._sending, self._recorder.timed(opening.route.request_id, "send"):
            if not (is_aborted or self._is_closed):
                self._large.put(address, opening)
                self._large.flush()
        self._do(self._send_what_follows, address, opening.attempt_id)

    def _send_what_follows(self, address: Address, attempt_id: int) -> None:
        for message in () if self._is_closed else self._behind.pop(attempt_id):
            self._small.put(address, message)

    def close(self) -> None:
        """Waits for a send that has begun, which must not outlive its host."""
        with self._sending:
            self._is_closed = True


def _sizes(opening: Open) -> tuple[int, int]:
    """Roughly the bytes of its text, and those of its media."""
    if (prompt := opening.prompt) is None:
        return 0, 0
    texts = [prompt.text or "", *(part.get("text", "") for part in prompt.parts())]
    text_bytes = sum(map(len, texts)) + 4 * len(prompt.token_ids or ())
    return text_bytes, sum(map(bytes_in, [opening.voice, *prompt.media_items()]))
