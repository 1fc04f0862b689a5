"""The replies' sound, between its arrival and the speakers."""

import threading
from collections import deque

import numpy as np

from ...stage import SAMPLE_RATE


class Player:
    """One thread may `take` while another adds and stops."""

    def __init__(self) -> None:
        self._lock, self._waiting = threading.Lock(), deque[np.ndarray]()
        self._turn: int | None = None
        self._played = 0

    @property
    def is_playing(self) -> bool:
        return bool(self._waiting)

    def add(self, turn: int, samples: np.ndarray) -> None:
        with self._lock:
            if turn != self._turn:
                self._waiting.clear()
                self._turn, self._played = turn, 0
            self._waiting.append(samples)

    def take(self, count: int) -> np.ndarray:
        """The next samples, filled up with silence."""
        block, filled = np.zeros(count, np.float32), 0
        with self._lock:
            while self._waiting and filled < count:
                piece, rest = np.split(self._waiting.popleft(), [count - filled])
                block[filled : filled + len(piece)] = piece
                filled += len(piece)
                if len(rest):
                    self._waiting.appendleft(rest)
            self._played += filled
        return block.clip(-1, 1)

    def stop(self, turn: int) -> float | None:
        """Falls silent. Returns the milliseconds played of this turn, if it had any sound."""
        with self._lock:
            self._waiting.clear()
            return 1000 * self._played / SAMPLE_RATE if turn == self._turn else None
