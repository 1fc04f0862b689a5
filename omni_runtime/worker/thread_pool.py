"""A bounded pool of threads that exist only while there is work."""

import threading
from collections import deque
from collections.abc import Callable


class ThreadPool:
    """Runs jobs in order of arrival. A job must not raise.

    A thread that has used torch keeps an OpenMP team until it exits. With more such threads than
    cores, GNU OpenMP stops spinning in every team, which slows decoding.
    """

    def __init__(self, name: str, max_threads: int) -> None:
        self._name, self._free = name, max_threads
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._free:
                return
            self._free -= 1
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._free += 1
                    return
                job = self._jobs.popleft()
            job()
