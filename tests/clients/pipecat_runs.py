"""Runs one of Pipecat's services in a pipeline."""

import asyncio

from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.workers.runner import WorkerRunner


class Watcher(FrameProcessor):
    """Notes what passes, until `is_done` says of it that it is enough."""

    def __init__(self, is_done):
        super().__init__()
        self.seen, self.done, self._is_done = [], asyncio.Event(), is_done

    def of(self, kind):
        return [frame for frame in self.seen if isinstance(frame, kind)]

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.seen.append(frame)
        if self._is_done(self):
            self.done.set()
        await self.push_frame(frame, direction)


async def run(service, given, is_done, after=(), **params):
    watcher, errors = Watcher(is_done), []
    worker = PipelineWorker(Pipeline([service, watcher, *after]), params=PipelineParams(**params))

    @worker.event_handler("on_pipeline_error")
    async def note(_, frame):
        errors.append(frame.error)
        watcher.done.set()

    @worker.event_handler("on_pipeline_started")
    async def feed(*_):
        await worker.queue_frames(given)

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await watcher.done.wait()
    await worker.cancel()
    await running
    assert errors == []
    return watcher
