"""POST /v1/audio/speech: the given text, as a file, as a stream of bytes or as events."""

from collections.abc import AsyncIterator
from contextlib import closing
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from ...errors import EngineGenerateError
from ...request.outputs import OmniRequestOutput
from ...stage import SAMPLE_RATE
from ..errors import ApiError
from ..service import Service
from ..transport.encoding import event, off_loop_if_large
from ..transport.exchange import Exchange
from .audio_formats import MEDIA_TYPES, AudioFile, AudioFormat, AudioStream, Tempo
from .endings import ending, ending_headers
from .fields import PromptFields, Voice, sampling_params

_MAX_CHARACTERS = 4096  # As OpenAI's.
_STATE_THEIR_LENGTH = ("wav", "flac")  # Some readers refuse them without it.

_Pieces = AsyncIterator[tuple[np.ndarray, OmniRequestOutput]]


class SpeechRequest(PromptFields):
    ignored: ClassVar = frozenset({"ref_text"})
    hints: ClassVar = {"instructions": ("",)}
    lacking: ClassVar = {"sample_rate": (SAMPLE_RATE,), "max_new_tokens": ()}

    input: str
    voice: Voice | None = None
    ref_audio: str | None = None
    response_format: AudioFormat | None = None
    speed: float = Field(default=1, ge=0.25, le=4)
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    seed: int | None = None

    def delivery(self, vllm_style: bool) -> tuple[str, str | None]:
        """The audio's format, and the stream's if it is streamed."""
        audio_format = self.response_format or ("wav" if vllm_style else "mp3")
        if self.stream_format or self.stream:
            return audio_format, self.stream_format or "sse"
        whole = self.stream is False or vllm_style or audio_format in _STATE_THEIR_LENGTH
        return audio_format, None if whole else "audio"


async def speech(service: Service, exchange: Exchange) -> None:
    service.require_output("audio")
    service.require_task("speak")
    request = await service.read_request(exchange, SpeechRequest)
    if (length := len(request.input)) > _MAX_CHARACTERS:
        problem = f"'input' has {length:,} characters, and the limit is {_MAX_CHARACTERS:,}"
        raise ApiError(f"{problem}; send it in parts", "input")
    sampling = [sampling_params({"seed": request.seed})]
    given = request.prompt_keys() | {"speak": request.input}
    prompt = await service.guarded_prompt(exchange, given, request.voice, request.ref_audio)
    audio_format, stream_format = request.delivery(service.settings.response_style == "vllm-omni")
    send = {None: _send_file, "audio": _send_bytes, "sse": _send_events}[stream_format]
    async with service.generate(exchange, prompt, sampling, "speech") as deltas:
        pieces = _at_speed(deltas, request.speed)
        del request, prompt  # They hold the voice's clip, and the speech can be long.
        await send(pieces, audio_format, exchange)


async def _at_speed(deltas: AsyncIterator[OmniRequestOutput], speed: float) -> _Pieces:
    """Nothing comes before the first sound, so that an error up to then has its own status."""
    tempo = None if speed == 1 else Tempo(speed)
    async for delta in deltas:
        samples = delta.multimodal_output["audio"].numpy()
        if tempo:
            samples = await off_loop_if_large(samples.nbytes, tempo.change, samples, delta.finished)
        if len(samples) or delta.finished:
            yield samples, delta


async def _send_file(pieces: _Pieces, audio_format: str, exchange: Exchange) -> None:
    with closing(AudioFile(audio_format)) as file:
        async for samples, delta in pieces:
            await file.add(samples)
            last = delta
        await exchange.reply(await file.finish(), MEDIA_TYPES[audio_format], ending_headers(last))


async def _send_bytes(pieces: _Pieces, audio_format: str, exchange: Exchange) -> None:
    stream = AudioStream(audio_format)
    async for samples, delta in pieces:
        data = await stream.encode(samples, delta.finished)
        await exchange.write(data, MEDIA_TYPES[audio_format])
    if delta.outputs[0].finish_reason != "stop":  # Only a broken connection can tell the client.
        cause = "the speech was cut short"
        raise EngineGenerateError(cause).summarised(cause)
    await exchange.end()


async def _send_events(pieces: _Pieces, audio_format: str, exchange: Exchange) -> None:
    exchange.error_events = lambda error: event({"type": "speech.audio.error"} | error.body())
    stream, head = AudioStream(audio_format), {"type": "speech.audio.delta"}
    async for samples, delta in pieces:
        data = await stream.encode_base64(samples, delta.finished)
        fields = {"audio": data, "response_format": audio_format}
        await exchange.write(event(head | fields) if data else b"")
    read = delta.metrics["num_tokens_in"]
    num_codes = delta.metrics["stage_metrics"][str(delta.stage_id)]["num_tokens_out"]
    usage = {"input_tokens": read, "output_tokens": num_codes, "total_tokens": read + num_codes}
    await exchange.end(event({"type": "speech.audio.done", "usage": usage} | ending([delta])))
