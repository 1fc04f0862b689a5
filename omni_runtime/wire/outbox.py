"""Gathers messages, so that each destination gets one call."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .messages import Address, Message, Numbered, Open


@dataclass
class Outbox:
    """`on_unsendable` gets an `Open` or a chunk that cannot be sent. Any other message that fails
    counts as lost, which a `Check` repairs.
    """

    send: Callable[[Address, list[Message]], None]
    on_unsendable: Callable[[Open | Numbered, Exception], None]
    _queued: dict[Address, list[Message]] = field(default_factory=dict)

    def put(self, address: Address, message: Message) -> None:
        self._queued.setdefault(address, []).append(message)

    def flush(self) -> None:
        """The stages come before the caller, as speech waits on them."""
        while self._queued:
            address = max(self._queued)
            self._send_or_blame(address, self._queued.pop(address))

    def _send_or_blame(self, address: Address, messages: list[Message]) -> None:
        try:
            self.send(address, messages)
        except Exception as error:
            if len(messages) > 1:  # Find the one at fault, and spare the others.
                for message in messages:
                    self._send_or_blame(address, [message])
            elif isinstance(messages[0], Open | Numbered):
                self.on_unsendable(messages[0], error)
