"""The peer of calls.py: Pipecat with faster-whisper, llama.cpp's server and Piper.

It runs in an environment of its own, with `pipecat-ai[whisper,piper,websocket]` and uvicorn.
A binary frame is 16-bit sound at 24 kHz, either way, and a text frame says what just happened.
Each part is set for the least delay, which is not Pipecat's default in the places marked (*).
"""

import argparse
import json
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, WebSocket
from faster_whisper import WhisperModel
from loguru import logger
from pipecat.audio.turn.smart_turn.base_smart_turn import SmartTurnParams
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_stop import TurnAnalyzerUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.utils.text.base_text_aggregator import Aggregation, TextType
from pipecat.utils.text.simple_text_aggregator import SimpleTextAggregator
from pipecat.workers.runner import WorkerRunner
from soxr import ResampleStream

RATE, FIRST_WORDS = 24_000, 4
NEWS = {
    frames.VADUserStoppedSpeakingFrame: "pause",
    frames.TranscriptionFrame: "hearing",
    frames.UserStoppedSpeakingFrame: "turn",
    frames.LLMTextFrame: "thinker",
}


class RawSound(FrameSerializer):
    def __init__(self) -> None:
        super().__init__()
        self._resampler = ResampleStream(RATE, 16_000, 1, "int16", "LQ")

    async def serialize(self, frame: Any) -> bytes | None:
        return frame.audio if isinstance(frame, frames.OutputAudioRawFrame) else None

    async def deserialize(self, data: Any) -> Any:
        samples = self._resampler.resample_chunk(np.frombuffer(data, np.int16))
        return frames.InputAudioRawFrame(samples.tobytes(), 16_000, 1) if len(samples) else None


class Reporter(BaseObserver):
    def __init__(self, socket: WebSocket) -> None:
        super().__init__()
        self._socket, self._seen = socket, set[int]()

    async def on_push_frame(self, data: Any) -> None:
        if (name := NEWS.get(type(data.frame))) and data.frame.id not in self._seen:
            self._seen.add(data.frame.id)
            text = getattr(data.frame, "text", "")
            await self._socket.send_text(json.dumps({"type": name, "text": text}))


class FirstWordsEarly(SimpleTextAggregator):
    """(*) The voice begins after a few words, as ours does, and not after a whole sentence."""

    is_first = True
    _text: str

    async def aggregate(self, text: str) -> AsyncIterator[Any]:
        if self.is_first and text.startswith(" ") and len(self._text.split()) >= FIRST_WORDS:
            self.is_first, words, self._text = False, self._text, ""
            yield Aggregation(text=words, type=TextType.SENTENCE)
        async for piece in super().aggregate(text):
            self.is_first = False
            yield piece

    async def flush(self) -> Any:
        self.is_first = True
        return await super().flush()

    async def handle_interruption(self) -> None:
        self.is_first = True
        await super().handle_interruption()


class EarlyPiper(PiperTTSService):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._text_aggregator = FirstWordsEarly()


class GreedyWhisper(WhisperSTTService):
    """(*) One beam, one temperature, and no times."""

    def __init__(self, settings: Any, **options: Any) -> None:
        self._folder = settings.model
        super().__init__(settings=settings, **options)

    def _load(self) -> None:
        self._model = WhisperModel(self._folder, device="cpu", compute_type="int8")
        greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
        self._model.transcribe = partial(self._model.transcribe, **greedy)


async def hold_call(args: argparse.Namespace, socket: WebSocket) -> None:
    await socket.accept()
    sound = {"audio_in_enabled": True, "audio_out_enabled": True, "audio_out_10ms_chunks": 1}
    transport = FastAPIWebsocketTransport(
        socket, FastAPIWebsocketParams(serializer=RawSound(), **sound)
    )
    heard = WhisperSTTService.Settings(model=args.whisper, language="en", no_speech_prob=1)
    # With its default of 1 s, it would answer before it had the last words.
    stt = GreedyWhisper(settings=heard, ttfs_p99_latency=5)
    sampling = OpenAILLMService.Settings(
        model="any", system_instruction=args.system, temperature=0, max_tokens=args.max_tokens
    )
    llm = OpenAILLMService(api_key="none", base_url=args.llm, settings=sampling)
    voice = PiperTTSService.Settings(voice=args.voice.stem)
    tts = EarlyPiper(download_dir=args.voice.parent, settings=voice)
    judge = LocalSmartTurnAnalyzerV3(
        smart_turn_model_path=args.turn_model, params=SmartTurnParams(stop_secs=1.8)
    )
    listening = LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(
            params=VADParams(confidence=0.5, start_secs=0.16, stop_secs=0.192, min_volume=0)
        ),
        user_turn_strategies=UserTurnStrategies(
            stop=[TurnAnalyzerUserTurnStopStrategy(turn_analyzer=judge)]
        ),
    )
    user, assistant = LLMContextAggregatorPair(LLMContext(), user_params=listening)
    worker = PipelineWorker(
        Pipeline([transport.input(), stt, user, llm, tts, transport.output(), assistant]),
        params=PipelineParams(audio_in_sample_rate=16_000, audio_out_sample_rate=RATE),
        observers=[Reporter(socket)],
        enable_rtvi=False,
    )

    @transport.event_handler("on_client_disconnected")
    async def hang_up(*_: object) -> None:
        await worker.cancel()

    await socket.send_text(json.dumps({"type": "session.updated"}))
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--llm", "--whisper", "--turn-model", "--system"):
        parser.add_argument(name, required=True)
    parser.add_argument("--voice", type=Path, required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-tokens", type=int, required=True)
    args, app = parser.parse_args(), FastAPI()
    logger.disable("pipecat")

    @app.websocket("/")
    async def call(socket: WebSocket) -> None:
        await hold_call(args, socket)

    uvicorn.run(app, host="127.0.0.1", port=args.port, log_level="warning")


if __name__ == "__main__":
    main()
