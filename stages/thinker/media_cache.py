"""Prepares and encodes each image, clip and video once, however many requests hold it."""

import hashlib
import json
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from omni_runtime.media import Audio, Video
from omni_runtime.stage import StageContext

from ..families.family import MediaItem

_ENTRY_BYTES = 1024  # Roughly what Python needs for an entry, besides its text and rows.


def content_key(content: np.ndarray | Audio | Video | None, *settings: Any) -> bytes:
    if isinstance(content, Video):
        timing = (content.timestamps, content.duration)
        return content_key(content.frames, timing, content_key(content.audio).hex(), *settings)
    if isinstance(content, Audio):
        return content_key(content.samples, content.sample_rate, *settings)
    array = np.ascontiguousarray(() if content is None else content)
    described = json.dumps([array.shape, array.dtype.str, settings], sort_keys=True, default=repr)
    digest = hashlib.sha256(described.encode())
    digest.update(array.data)
    return digest.digest()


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
    item: MediaItem

    def __init__(self, key: bytes) -> None:
        self.key, self.preparing, self.is_prepared = key, _Turns(), False
        self.rows: list[torch.Tensor] = []


class MediaCache:
    """Safe to call from several threads. Besides the entries in use, it keeps `max_bytes`."""

    def __init__(self, max_bytes: int, context: StageContext) -> None:
        self._max_bytes, self._context = max_bytes, context
        self._lock, self._encoding = threading.Lock(), _Turns()
        self._entries: WeakValueDictionary[bytes, Entry] = WeakValueDictionary()
        self._kept: OrderedDict[Entry, int] = OrderedDict()
        self._kept_bytes = 0

    def prepare(self, key: bytes, make: Callable[[], MediaItem]) -> Entry:
        with self._lock:
            entry = self._entries.setdefault(key, Entry(key))
        with entry.preparing.take(self._context):
            if not entry.is_prepared:
                entry.item, entry.is_prepared = make(), True
        return entry

    @contextmanager
    def turn(self, check_wanted: Callable[[], None]) -> Iterator[None]:
        """The right to run an encoder."""
        with self._encoding.take(self._context), torch.inference_mode():
            check_wanted()
            yield

    def encode(self, entry: Entry, check_wanted: Callable[[], None]) -> list[torch.Tensor]:
        """Requests take turns, a piece each, so a small one never waits long."""
        pending = entry.item.pending
        while len(entry.rows) < entry.item.num_pieces:
            with self.turn(check_wanted):
                if pending:
                    entry.rows.append(pending[0]().cpu())  # A card's memory is for the KV cache.
                    pending.pop(0)
        self._keep(entry)
        return entry.rows

    def _keep(self, entry: Entry) -> None:
        size = _ENTRY_BYTES + len(entry.item.text) + sum(rows.nbytes for rows in entry.rows)
        if size > self._max_bytes:
            return
        with self._lock:
            self._kept_bytes += size - self._kept.pop(entry, 0)
            self._kept[entry] = size
            while self._kept_bytes > self._max_bytes:
                self._kept_bytes -= self._kept.popitem(last=False)[1]
