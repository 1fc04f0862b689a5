"""Prepares and encodes each image, clip and video once, however many requests hold it."""

import json
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache

from omni_runtime.request.media_keys import Keyed
from omni_runtime.stage import InputError, Request, StageContext

from ..families.family import MediaItem

_ENTRY_BYTES = 1024  # Roughly what Python needs for an entry, besides its text and rows.


def key_of(item: Keyed, *settings: Any) -> Hashable:
    """For something that is made from the item with these settings."""
    return item.key, json.dumps(settings, sort_keys=True, default=repr)


def check_wanted(request: Request) -> None:
    if request.is_dropped():
        raise InputError("the request was aborted")


class _Turns:
    """A lock that is granted in order of asking."""

    def __init__(self) -> None:
        self._changed, self._queue = threading.Condition(), deque[object]()

    @contextmanager
    def take(self, context: StageContext) -> Iterator[None]:
        ticket = object()
        with context.idle(), self._changed:
            self._queue.append(ticket)
            self._changed.wait_for(lambda: self._queue[0] is ticket)
        try:
            context.share_cores()
            yield
        finally:
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()


class Entry:
    def __init__(self, key: Hashable) -> None:
        self.key, self.preparing = key, _Turns()
        self.value: Any = None
        self.rows: list[torch.Tensor] = []
        """Those of a `MediaItem`'s pieces that are encoded."""

    def num_bytes(self) -> int:
        text = self.value.text if isinstance(self.value, MediaItem) else repr(self.value)
        return _ENTRY_BYTES + len(text) + sum(rows.nbytes for rows in self.rows)


class MediaCache:
    """Safe to call from several threads. Besides the entries in use, it keeps `max_bytes`."""

    def __init__(self, max_bytes: int, context: StageContext) -> None:
        self._context, self._lock, self._encoding = context, threading.Lock(), _Turns()
        self._entries = WeakValueDictionary[Hashable, Entry]()
        self._kept = LRUCache[Hashable, Entry](max_bytes, Entry.num_bytes)

    def prepare(self, key: Hashable, make: Callable[[], Any]) -> Entry:
        with self._lock:
            entry = self._entries.setdefault(key, Entry(key))
        with entry.preparing.take(self._context):
            if entry.value is None:
                entry.value = make()
        return entry

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Something small that needs no encoding."""
        return self._keep(self.prepare(key, make)).value

    @contextmanager
    def turn(self, request: Request, activity: str) -> Iterator[None]:
        """The right to run an encoder."""
        with ExitStack() as held:
            with request.timed("wait for encoder"):
                held.enter_context(self._encoding.take(self._context))
            check_wanted(request)
            with request.timed(activity), torch.inference_mode():
                yield

    def encode(self, entry: Entry, request: Request, kind: str) -> list[torch.Tensor]:
        """Requests take turns, a piece each, so a small one never waits long."""
        pending = entry.value.pending
        while len(entry.rows) < entry.value.num_pieces:
            with self.turn(request, f"encode {kind}"):
                if pending:
                    entry.rows.append(pending[0]().cpu())  # A card's memory is for the KV cache.
                    pending.pop(0)
        return self._keep(entry).rows

    def _keep(self, entry: Entry) -> Entry:
        with self._lock, suppress(ValueError):  # It is larger than the whole cache.
            self._kept[entry.key] = entry
        return entry
