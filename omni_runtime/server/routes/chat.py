"""POST /v1/chat/completions: the reply, whole or as server-sent events."""

import time
import uuid
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from typing import Any

from ...request.outputs import OmniRequestOutput
from ...request.tools import ToolCall
from ...stage import SAMPLE_RATE
from ..service import TRANSCRIPT_LIFETIME_S, Service
from ..transport.encoding import (
    END_OF_EVENTS,
    LongJson,
    event,
    json_pieces,
    off_loop_if_large,
    to_base64,
)
from ..transport.exchange import Exchange
from ..transport.spool import SpooledList
from .audio_formats import AudioFile, AudioStream
from .chat_request import ChatRequest
from .choices import CallPiece, Choice, Piece, Sound, Usage, logprobs_of
from .reply_fields import varied

_Deltas = AsyncIterator[OmniRequestOutput]
_KIND = "chatcmpl"


async def chat_completions(service: Service, exchange: Exchange) -> None:
    request = await service.read_request(exchange, ChatRequest)
    reply = _Reply(service, request, exchange.id)
    sampling = varied(request.sampling(), service.usual_sampling, request.n)
    service.reserve(exchange, request.n)
    prompt = await service.guarded_prompt(
        exchange,
        request.prompt(service.transcripts, service.omni.can_think) | {"modalities": reply.outputs},
        request.audio.voice or request.voice,
        request.audio.ref_audio or request.ref_audio,
    )
    # Only a later stage can refuse a clip, and that should still be a 400.
    reply.waits_for_audio = isinstance(prompt.voice, bytes)
    async with service.generate_choices(exchange, [prompt], sampling, _KIND) as deltas:
        del request, prompt  # They hold the media, and a reply can be long.
        try:
            await (reply.stream if reply.is_streamed else reply.send_whole)(deltas, exchange)
        finally:  # A reply that its listener cut short belongs to the history too.
            for choice in reply.choices if reply.spoken and exchange.media_type else ():
                service.transcripts[reply.audio_id(choice)] = choice.text


class _Reply:
    def __init__(self, service: Service, request: ChatRequest, request_id: str) -> None:
        self.is_streamed, self._with_usage = request.stream, request.stream_options.include_usage
        self._num_logprobs = request.num_logprobs
        self.waits_for_audio = False
        self._vllm_style = service.settings.response_style == "vllm-omni"
        asked = request.modalities or (service.output_types if self._vllm_style else ["text"])
        for kind in asked:
            service.require_output(kind, "modalities")
        self.spoken, self._written = "audio" in asked, "text" in asked
        self._has_audio_field = self.spoken and not self._vllm_style
        # Speech comes with its transcript.
        self.outputs: list[str] = list(service.output_types) if self.spoken else ["text"]
        raw = request.stream and not self._vllm_style
        self._format = request.audio.format or ("pcm16" if raw else "wav")
        self.choices = [Choice(index) for index in range(request.n)]
        self._audio_ids = [f"audio_{uuid.uuid4().hex}" for _ in self.choices]
        self._head = {
            "id": f"{_KIND}-{request_id}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._expires_at = int(time.time()) + TRANSCRIPT_LIFETIME_S

    def audio_id(self, choice: Choice) -> str:
        return self._audio_ids[choice.index]

    async def send_whole(self, deltas: _Deltas, exchange: Exchange) -> None:
        with ExitStack() as stack:
            files = [stack.enter_context(closing(AudioFile(self._format))) for _ in self.choices]
            logprobs = [stack.enter_context(closing(SpooledList())) for _ in self.choices]
            async for delta in deltas:
                for piece in self.choices[delta.index].take(delta):
                    if isinstance(piece, Sound):
                        await files[delta.index].add(piece.samples)
                logprobs[delta.index].extend(self._logprobs(delta))
            parts = zip(self.choices, files, logprobs, strict=True)
            whole = self._head | {"choices": [await self._whole(*each) for each in parts]}
            totals = {"usage": self._usage(), "metrics": delta.metrics}
            await exchange.reply(json_pieces(whole | totals | _heard(self.choices[0])))

    async def _whole(self, choice: Choice, audio: AudioFile, logprobs: SpooledList) -> Any:
        text, calls = choice.text, choice.calls
        content = text if self._written and (text or not calls) else None
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message["tool_calls"] = [_call(call) for call in calls]
        if reasoning := choice.reasoning:
            message["reasoning_content"] = reasoning
        listed = None if self._num_logprobs is None else {"content": LongJson(logprobs)}
        whole = {"index": choice.index, "message": message, "logprobs": listed, **choice.ending}
        if self.spoken:
            message["audio"] = {
                "id": self.audio_id(choice),
                "data": LongJson([b'"'], map(b64encode, await audio.finish()), [b'"']),
                "expires_at": self._expires_at,
                "transcript": text,
            }
            whole["audio_metadata"] = self._audio_metadata(audio.num_samples)
        return whole

    async def stream(self, deltas: _Deltas, exchange: Exchange) -> None:
        encoders: dict[int, AudioStream] = {}
        unsent = []
        async for delta in deltas:
            choice = self.choices[delta.index]
            pieces = choice.take(delta)
            if choice.index not in encoders:
                encoders[choice.index] = AudioStream(self._format)
                unsent.append(self._opening(choice))
            if logprobs := self._logprobs(delta):
                first = self._delta(pieces.pop(0)) if pieces else {}
                unsent.append(self._event(choice, first, logprobs={"content": logprobs}))
            for piece in pieces:
                if isinstance(piece, Sound):
                    unsent.append(await self._audio_event(choice, encoders[choice.index], piece))
                    self.waits_for_audio = False
                else:
                    unsent.append(self._event(choice, self._delta(piece)))
            if len(choice.finals) == len(self.outputs):
                unsent.append(self._closing(choice))
            if not self.waits_for_audio and unsent:
                await exchange.write(b"".join(unsent))
                unsent.clear()
        if self._with_usage:
            unsent.append(event(self._head | {"choices": [], "usage": self._usage()}))
        await exchange.end(b"".join(unsent) + END_OF_EVENTS)

    def _opening(self, choice: Choice) -> bytes:
        delta: dict[str, Any] = {"role": "assistant", "content": "" if self._written else None}
        if self._has_audio_field:
            delta["audio"] = {"id": self.audio_id(choice), "data": "", "transcript": ""}
        return self._event(choice, delta, beside=_heard(choice))

    def _closing(self, choice: Choice) -> bytes:
        metrics = {"metrics": choice.finals[-1].metrics}
        end = self._event(choice, {}, beside=metrics, **choice.ending)
        if not self._has_audio_field:
            return end
        last = {"data": "", "transcript": "", "expires_at": self._expires_at}
        return self._event(choice, {"audio": last}, "audio") + end

    def _delta(self, piece: Piece) -> dict[str, Any]:
        assert not isinstance(piece, Sound)
        if isinstance(piece, CallPiece):  # Clients join every string, the name and id too.
            call = piece.call
            new = _call(call) if piece.is_first else {"function": {"arguments": call.arguments}}
            return {"tool_calls": [{"index": call.index, **new}]}
        if piece.kind == "reasoning":
            return {"reasoning_content": piece.text}
        delta: dict[str, Any] = {"content": piece.text} if self._written else {}
        if self._has_audio_field:
            delta["audio"] = {"data": "", "transcript": piece.text}
        return delta

    async def _audio_event(self, choice: Choice, encoder: AudioStream, sound: Sound) -> bytes:
        if not self._vllm_style:
            data = await encoder.encode_base64(sound.samples, sound.is_last)
            delta = {"audio": {"data": data, "transcript": ""}}
            return self._event(choice, delta, "audio") if data else b""
        if not len(sound.samples):
            return b""
        with closing(AudioFile(self._format)) as whole:
            await whole.add(sound.samples)
            file = b"".join(await whole.finish())
        content = await off_loop_if_large(len(file), to_base64, file)
        metadata = self._audio_metadata(len(sound.samples))
        return self._event(choice, {"content": content}, "audio", audio_metadata=metadata)

    def _event(
        self,
        choice: Choice,
        delta: dict[str, Any],
        modality: str = "text",
        beside: Any = None,
        **more: Any,
    ) -> bytes:
        if not (delta or more):
            return b""
        entry = {"index": choice.index, "delta": delta, "finish_reason": None, **more}
        chunk = {**self._head, "choices": [entry], **(beside or {})}
        if self._vllm_style:
            chunk["modality"] = modality
        return event(chunk)

    def _logprobs(self, delta: OmniRequestOutput) -> list[dict[str, Any]]:
        is_text = delta.final_output_type == "text"
        return logprobs_of(delta.outputs[0], self._num_logprobs) if is_text else []

    def _audio_metadata(self, count: int) -> dict[str, Any]:
        layout = {"sample_rate_hz": SAMPLE_RATE, "channels": 1}
        return {"format": self._format, "frame_count": count, **layout}

    def _usage(self) -> dict[str, Any]:
        return Usage.of(self.choices, len(self.choices)).of_completion()


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _heard(choice: Choice) -> dict[str, list[str]]:
    return {"heard": choice.heard} if choice.heard else {}
