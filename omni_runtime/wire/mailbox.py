"""What waits for the caller's next call. A call takes milliseconds from the model's cores."""

import math
import threading
import time
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: list[Item] = []
        self._interval_s = math.inf
        self._changed = threading.Condition()

    def put(self, item: Item, interval_s: float) -> None:
        """It may stay until `take` has waited that long, so that others can join it."""
        with self._changed:
            self._items.append(item)
            if interval_s < self._interval_s:
                self._interval_s = interval_s
                self._changed.notify()

    def take(self, timeout: float) -> list[Item]:
        began = time.monotonic()
        with self._changed:
            while (left := began + min(self._interval_s, timeout) - time.monotonic()) > 0:
                self._changed.wait(left)
            items, self._items, self._interval_s = self._items, [], math.inf
        return items
