"""One spoken call with each client of the Realtime API.

The caller asks for the weather, which takes a tool. They cut into the answer with another
question, and hear the answer to that.
"""

import asyncio
import base64
import itertools
import json
import logging
import time
from contextlib import asynccontextmanager

import agents
import openai
import pytest
from agents.realtime import RealtimeAgent, RealtimeRunner
from livekit import rtc
from livekit.agents import Agent, AgentSession, llm
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins.openai.realtime import RealtimeModel
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner
from weather import CAPITAL, CITY, FORECAST, FUNCTION, QUESTION

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("recorded_call")]

INSTRUCTIONS = "You are a helpful assistant."
RATE, PIECE_S, PIECE_BYTES = 24000, 0.02, 960


class Caller:
    def __init__(self, recordings):
        self._recordings, self._unsaid = recordings, b""
        self.cities, self.errors, self.items = [], [], []
        """The last has the id of each reply that began to play, once there is a forecast."""

    async def microphone(self):
        """In real time, and silent between their questions."""
        began = time.monotonic()
        for count in itertools.count():
            await asyncio.sleep(began + count * PIECE_S - time.monotonic())
            piece, self._unsaid = self._unsaid[:PIECE_BYTES], self._unsaid[PIECE_BYTES:]
            yield piece.ljust(PIECE_BYTES, b"\0")

    async def speak_into(self, send):
        async for piece in self.microphone():
            await send(piece)

    def get_weather(self, city):
        self.cities.append(city)
        return FORECAST

    def hears(self, item_id):
        if self.cities and item_id not in self.items:
            self.items.append(item_id)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not (condition() or self.errors):
                await asyncio.sleep(0.01)
        assert self.errors == []

    async def hold_the_call(self):
        self._unsaid = self._recordings[QUESTION]
        await self.until(lambda: self.items)
        self._unsaid = self._recordings[CAPITAL]
        await self.until(lambda: len(self.items) > 1)
        assert "Paris" in self.cities[0]


@pytest.fixture(scope="module")
def recordings():
    speech = openai.OpenAI().audio.speech
    options = {"model": "tts-1", "voice": "alloy", "response_format": "pcm"}
    return {
        words: speech.create(input=words, extra_body={"seed": 0}, **options).content
        for words in (QUESTION, CAPITAL)
    }


@pytest.fixture
def caller(recordings):
    return Caller(recordings)


@asynccontextmanager
async def beside(*work):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        yield
        for task in tasks:
            task.cancel()


def check_the_cut(events, item_id):
    (cut,) = (event for event in events if event["type"] == "conversation.item.truncated")
    assert cut["item_id"] == item_id and cut["audio_end_ms"] > 0


async def test_openai(caller):
    events = []

    async def append(piece):
        await line.input_audio_buffer.append(audio=base64.b64encode(piece).decode())

    async def listen():
        async for event in line:
            events.append(event.to_dict())
            if event.type == "response.output_audio.delta":
                caller.hears(event.item_id)
            elif event.type == "input_audio_buffer.speech_started" and caller.items:
                place = {"item_id": caller.items[-1], "content_index": 0}
                await line.conversation.item.truncate(**place, audio_end_ms=200)
            elif event.type == "response.function_call_arguments.done":
                result = caller.get_weather(**json.loads(event.arguments))
                item = {"type": "function_call_output", "call_id": event.call_id, "output": result}
                await line.conversation.item.create(item=item)
                await line.response.create()
            elif event.type == "error":
                caller.errors.append(event.error)

    async with openai.AsyncOpenAI().realtime.connect(model="gpt-realtime") as line:
        session = {"instructions": INSTRUCTIONS, "tools": [{"type": "function", **FUNCTION}]}
        await line.session.update(session={"type": "realtime", **session})
        async with beside(listen(), caller.speak_into(append)):
            await caller.hold_the_call()
    check_the_cut(events, caller.items[0])


async def test_openai_agents(caller, socket_url):
    events, kinds = [], set()

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return caller.get_weather(city)

    async def listen():
        async for event in session:
            kinds.add(event.type)
            if event.type == "audio":
                caller.hears(event.item_id)
            elif event.type == "error":
                caller.errors.append(event.error)
            elif event.type == "raw_model_event" and event.data.type == "raw_server_event":
                events.append(event.data.data)

    runner = RealtimeRunner(
        RealtimeAgent("Assistant", instructions=INSTRUCTIONS, tools=[get_weather])
    )
    session = await runner.run(model_config={"url": socket_url})
    async with session, beside(listen(), caller.speak_into(session.send_audio)):
        await caller.hold_the_call()
    check_the_cut(events, caller.items[0])
    assert {"tool_end", "audio_interrupted", "history_updated"} <= kinds


class LiveKitMicrophone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="caller")
        self._pieces = caller.microphone()

    async def __anext__(self):
        return rtc.AudioFrame(await anext(self._pieces), RATE, 1, PIECE_BYTES // 2)


class LiveKitSpeaker(io.AudioOutput):
    """It plays in real time."""

    def __init__(self):
        super().__init__(label="caller", capabilities=io.AudioOutputCapabilities(pause=False))
        self._began, self._seconds, self._timer = None, 0, None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if self._began is None:
            self._began, self._seconds = time.time(), 0
            self.on_playback_started(created_at=self._began)
        self._seconds += frame.duration

    def flush(self):
        super().flush()
        if self._began:
            left = self._began + self._seconds - time.time()
            self._timer = asyncio.get_running_loop().call_later(left, self._finish, False)

    def clear_buffer(self):
        self._finish(True)

    def _finish(self, interrupted):
        if self._timer:
            self._timer.cancel()
        if self._began:
            played, self._began = min(time.time() - self._began, self._seconds), None
            self.on_playback_finished(playback_position=played, interrupted=interrupted)


async def test_livekit(caller, base_url, caplog):
    events = []

    @llm.function_tool
    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return caller.get_weather(city)

    def note(event):
        events.append(event)
        if event["type"] == "response.output_audio.delta":
            caller.hears(event["item_id"])

    agent = Agent(instructions=INSTRUCTIONS, tools=[get_weather])
    # By default it mutes the caller for the first 3 s of the first reply.
    session = AgentSession(llm=RealtimeModel(base_url=base_url), aec_warmup_duration=None)
    async with http_context.open(), session:
        session.input.audio, session.output.audio = LiveKitMicrophone(caller), LiveKitSpeaker()
        session.on("error", caller.errors.append)
        await session.start(agent)
        agent.realtime_llm_session.on("openai_server_event_received", note)
        await caller.hold_the_call()
        said = session.history.messages()
        assert [each for each in caplog.records if each.levelno >= logging.ERROR] == []
    check_the_cut(events, caller.items[0])
    assert next(each for each in said if each.id == caller.items[0]).interrupted
    assert "weather" in next(each for each in said if each.role == "user").text_content


class PipecatSpeaker(BaseOutputTransport):
    """It plays in real time."""

    def __init__(self, on_sound):
        super().__init__(TransportParams(audio_out_enabled=True))
        self._on_sound = on_sound

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self._on_sound()
        await asyncio.sleep(frame.num_frames / frame.sample_rate)
        return True


async def test_pipecat(caller, socket_url):
    settings = OpenAIRealtimeLLMService.Settings(system_instruction=INSTRUCTIONS)
    service = OpenAIRealtimeLLMService(api_key="none", base_url=socket_url, settings=settings)
    replies = {}

    async def get_weather(call):
        await call.result_callback(caller.get_weather(**call.arguments))

    @service.event_handler("on_conversation_item_created")
    @service.event_handler("on_conversation_item_updated")
    async def note(_, item_id, item):
        if item and item.role == "assistant":
            replies[item_id] = item

    service.register_function("get_weather", get_weather)
    schema = FunctionSchema(FUNCTION["name"], FUNCTION["description"], CITY, ["city"])
    context = LLMContext([], ToolsSchema([schema]))
    user, assistant = LLMContextAggregatorPair(context)
    speaker = PipecatSpeaker(lambda: caller.hears([*replies][-1]))
    worker = PipelineWorker(
        Pipeline([user, service, speaker, assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE),
    )

    @worker.event_handler("on_pipeline_error")
    async def fail(_, frame):
        caller.errors.append(frame.error)

    async def send(piece):
        await worker.queue_frame(frames.InputAudioRawFrame(piece, RATE, 1))

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await worker.queue_frame(frames.LLMRunFrame())  # It speaks first.
    async with beside(runner.run(), caller.speak_into(send)):
        await caller.until(lambda: replies or caller.cities)
        await caller.hold_the_call()
        kept = await service.retrieve_conversation_item(caller.items[0])
        await worker.cancel()
    whole = replies[caller.items[0]].content[0].transcript
    assert whole.startswith(cut := kept.content[0].transcript) and len(cut) < len(whole.strip())
