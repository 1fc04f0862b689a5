"""Pipecat's services for OpenAI, each in a pipeline."""

import asyncio

import pytest
import soundfile
from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner
from weather import CITY, FORECAST, FUNCTION, QUESTION, WORDS

pytestmark = pytest.mark.anyio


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


async def test_the_llm_calls_a_function_and_goes_on():
    llm, cities = OpenAILLMService(), []

    async def get_weather(call):
        cities.append(call.arguments["city"])
        await call.result_callback(FORECAST)

    llm.register_function("get_weather", get_weather)
    schema = FunctionSchema(FUNCTION["name"], FUNCTION["description"], CITY, ["city"])
    context = LLMContext([{"role": "user", "content": QUESTION}], ToolsSchema([schema]))
    watcher = await run(
        llm,
        [frames.LLMContextFrame(context)],
        lambda watcher: len(watcher.of(frames.LLMFullResponseEndFrame)) > len(cities) > 0,
        after=[LLMAssistantAggregator(context)],
    )
    assert "Paris" in cities[0]
    assert "sunny" in "".join(frame.text for frame in watcher.of(frames.LLMTextFrame))


async def heard(pcm, rate):
    given = [
        frames.VADUserStartedSpeakingFrame(),
        frames.InputAudioRawFrame(pcm, rate, 1),
        frames.VADUserStoppedSpeakingFrame(),
    ]
    kind = frames.TranscriptionFrame
    watcher = await run(OpenAISTTService(), given, lambda w: w.of(kind), audio_in_sample_rate=rate)
    return watcher.of(kind)[0].text.lower()


async def test_stt(clip):
    samples, rate = soundfile.read(clip, dtype="int16")
    assert "sunny and warm" in await heard(samples.tobytes(), rate)


async def test_tts():
    given = [frames.TTSSpeakFrame(WORDS)]
    watcher = await run(OpenAITTSService(), given, lambda w: w.of(frames.TTSStoppedFrame))
    pieces = watcher.of(frames.TTSAudioRawFrame)
    pcm = b"".join(piece.audio for piece in pieces)
    assert "good morning" in await heard(pcm, pieces[0].sample_rate)
