"""Pipecat's services for OpenAI, each in a pipeline."""

import pytest
import soundfile
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesHttpLLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat_runs import run
from weather import CITY, DEGREES, FORECAST, FUNCTION, QUESTION, WORDS

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", [OpenAILLMService, OpenAIResponsesHttpLLMService])
async def test_the_llm_calls_a_function_and_goes_on(kind):
    llm, cities = kind(), []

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
    assert DEGREES in "".join(frame.text for frame in watcher.of(frames.LLMTextFrame))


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
