"""Stages that sleep where a GPU would compute, and send what a large speech model's stages send.

They stand in for GPUs when the runtime itself is measured. Their step times are in sleeping.yaml.
"""

import time
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from omni_runtime.stage import SAMPLE_RATE, Chunk, Request, Stage, StageContext, StageSettings

HIDDEN_SIZE = 4096
CODES_PER_TOKEN = 8
CODES_PER_SECOND = 25
_WORDS = (" the", " quick", " brown", " fox", " jumps", " over", " a", " dog.")


class SleepSettings(StageSettings):
    max_num_seqs: int
    step_ms: float
    """A step takes this long, and `row_ms` more for each request in it."""
    row_ms: float


@dataclass
class Job:
    request: Request
    available: int = 0
    """The tokens or codes that its input so far allows."""
    made: int = 0
    input_ended: bool = False
    held: bool = False

    @property
    def left(self) -> int:
        return self.available - self.made

    @property
    def finish_reason(self) -> str | None:
        return "stop" if self.input_ended and not self.left else None


class Sleeper(Stage):
    """Continuous batching: each step advances the oldest requests that can go on."""

    Settings = SleepSettings

    def __init__(self, settings: SleepSettings, context: StageContext) -> None:
        super().__init__(settings, context)
        self.jobs: dict[str, Job] = {}

    @abstractmethod
    def advance(self, job: Job) -> Chunk | None: ...

    def is_ready(self, job: Job) -> bool:
        return job.left > 0 or job.input_ended

    def add(self, request: Request, prepared: None) -> None:
        self.jobs[request.request_id] = Job(request)

    def has_work(self) -> bool:
        return any(not job.held and self.is_ready(job) for job in self.jobs.values())

    def step(self) -> list[Chunk]:
        began, batch = time.perf_counter(), self.next_batch()
        chunks = [chunk for job in batch if (chunk := self.advance(job))]
        for chunk in chunks:
            if chunk.last:
                self.drop(chunk.request_id)
        step_s = (self.settings.step_ms + self.settings.row_ms * len(batch)) / 1000
        time.sleep(max(0.0, began + step_s - time.perf_counter()))
        return chunks

    def next_batch(self) -> list[Job]:
        ready = [job for job in self.jobs.values() if not job.held and self.is_ready(job)]
        return ready[: self.settings.max_num_seqs]

    def drop(self, request_id: str) -> None:
        self.jobs.pop(request_id, None)

    def hold(self, request_id: str, held: bool) -> None:
        if job := self.jobs.get(request_id):
            job.held = held

    def num_waiting(self) -> int:
        return max(0, len(self.jobs) - self.settings.max_num_seqs)


class Thinker(Sleeper):
    """A token a step, with its hidden state, up to `max_tokens`."""

    def add(self, request: Request, prepared: None) -> None:
        self.jobs[request.request_id] = Job(request, request.sampling.max_tokens or 1, 0, True)

    def advance(self, job: Job) -> Chunk:
        job.made += 1
        token = job.made % len(_WORDS)
        chunk = Chunk(job.request.request_id, _WORDS[token], [token])
        chunk.finish_reason = job.finish_reason
        if job.request.has_consumer:
            chunk.tensors["hidden"] = np.zeros((1, HIDDEN_SIZE), np.float16)
        return chunk


class Talker(Sleeper):
    """A code a step, sent on a second's worth at a time."""

    def receive(self, chunk: Chunk) -> None:
        job = self.jobs[chunk.request_id]
        job.available += CODES_PER_TOKEN * len(chunk.token_ids)
        job.input_ended = chunk.last

    def is_full(self, request_id: str) -> bool:
        return request_id in self.jobs and self.jobs[request_id].left >= 8 * CODES_PER_SECOND

    def advance(self, job: Job) -> Chunk | None:
        job.made += 1
        count = (job.made - 1) % CODES_PER_SECOND + 1
        if count < CODES_PER_SECOND and not job.finish_reason:
            return None
        return Chunk(job.request.request_id, "", [0] * count, finish_reason=job.finish_reason)


class Token2Wav(Sleeper):
    """A second of sound a step."""

    def __init__(self, settings: SleepSettings, context: StageContext) -> None:
        super().__init__(settings, context)
        self._tone = 0.1 * np.sin(np.linspace(0, 440 * np.pi, SAMPLE_RATE, dtype=np.float32))

    def receive(self, chunk: Chunk) -> None:
        job = self.jobs[chunk.request_id]
        job.available += len(chunk.token_ids)
        job.input_ended = chunk.last

    def is_full(self, request_id: str) -> bool:
        return request_id in self.jobs and self.jobs[request_id].left >= 4 * CODES_PER_SECOND

    def next_batch(self) -> list[Job]:
        """Requests take turns, since all their listeners are waiting."""
        batch = super().next_batch()
        for job in batch:
            self.jobs[job.request.request_id] = self.jobs.pop(job.request.request_id)
        return batch

    def advance(self, job: Job) -> Chunk:
        codes = min(job.left, CODES_PER_SECOND)
        job.made += codes
        audio = self._tone[: codes * SAMPLE_RATE // CODES_PER_SECOND].copy()
        return Chunk(job.request.request_id, audio=audio, finish_reason=job.finish_reason)
