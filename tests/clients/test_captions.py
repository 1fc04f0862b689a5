"""Each client's speech-to-text over a Realtime socket, in a session that only transcribes."""

import numpy as np
import pytest
import soundfile
import soxr
from agents.voice import OpenAIVoiceModelProvider, StreamedAudioInput, STTModelSettings
from livekit import rtc
from livekit.agents import stt
from livekit.agents.utils import http_context
from livekit.plugins.openai import STT
from pipecat.frames import frames
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat_runs import run

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("recorded_call")]

RATE = 24000


@pytest.fixture(scope="module")
def samples(clip):
    """With two seconds of silence at the end."""
    return np.pad(soxr.resample(*soundfile.read(clip, dtype="int16"), RATE), (0, 2 * RATE))


async def test_openai_agents_captions(samples):
    model, given = OpenAIVoiceModelProvider().get_stt_model(None), StreamedAudioInput()
    session = await model.create_session(given, STTModelSettings(), False, False)
    await given.add_audio(samples)
    await given.add_audio(None)
    turns = [turn async for turn in session.transcribe_turns()]
    await session.close()
    assert "sunny and warm" in turns[0]


@pytest.mark.parametrize("model", ["gpt-4o-transcribe", "gpt-live-transcribe"])
async def test_livekit_captions(samples, model):
    """With the second, it finds the turns itself."""
    errors = []
    async with http_context.open(), STT(model=model, use_realtime=True) as listener:
        listener.on("error", errors.append)
        async with listener.stream() as stream:
            stream.push_frame(rtc.AudioFrame(samples.tobytes(), RATE, 1, len(samples)))
            finals = (e async for e in stream if e.type == stt.SpeechEventType.FINAL_TRANSCRIPT)
            (heard,) = (await anext(finals)).alternatives
    assert ("sunny and warm" in heard.text, errors) == (True, [])


async def test_pipecat_captions(samples, socket_url):
    given = [
        frames.VADUserStartedSpeakingFrame(),
        frames.InputAudioRawFrame(samples.tobytes(), RATE, 1),
        frames.VADUserStoppedSpeakingFrame(),
    ]
    service = OpenAIRealtimeSTTService(api_key="none", base_url=socket_url)
    kind = frames.TranscriptionFrame
    watcher = await run(service, given, lambda w: w.of(kind), audio_in_sample_rate=RATE)
    assert "sunny and warm" in watcher.of(kind)[0].text
