"""POST /v1/chat/completions: the reply, whole or as server-sent events."""

import time
import uuid
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

import numpy as np

from ...request.outputs import CompletionOutput, OmniRequestOutput
from ...stage import SAMPLE_RATE, Logprob
from ..service import TRANSCRIPT_LIFETIME_S, Service
from ..transport.encoding import (
    END_OF_EVENTS,
    LongJson,
    event,
    json_pieces,
    off_loop_if_large,
    to_base64,
    to_json,
)
from ..transport.exchange import Exchange
from ..transport.spool import Spool
from .audio_formats import AudioFile, AudioStream
from .chat_request import ChatRequest
from .endings import ending

_Deltas = AsyncIterator[OmniRequestOutput]
_KIND = "chatcmpl"
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


async def chat_completions(service: Service, exchange: Exchange) -> None:
    request = await service.read_request(exchange, ChatRequest)
    reply, sampling = _Reply(service, request, exchange.id), request.sampling()
    prompt = await service.guarded_prompt(
        exchange,
        request.prompt(reply.outputs, service.transcripts),
        request.audio.voice or request.voice,
        request.audio.ref_audio or request.ref_audio,
    )
    # Only a later stage can refuse a clip, and that should still be a 400.
    reply.waits_for_audio = isinstance(prompt.voice, bytes)
    async with service.generate(exchange, prompt, sampling, _KIND) as deltas:
        del request, prompt  # They hold the media, and a reply can be long.
        try:
            await (reply.stream if reply.is_streamed else reply.send_whole)(deltas, exchange)
        finally:  # A reply that its listener cut short belongs to the history too.
            if reply.spoken and exchange.media_type:
                service.transcripts[reply.audio_id] = reply.text


class _Reply:
    def __init__(self, service: Service, request: ChatRequest, request_id: str) -> None:
        self.is_streamed, self._with_usage = request.stream, request.stream_options.include_usage
        self._with_logprobs, self._top_logprobs = request.logprobs, request.top_logprobs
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
        self.audio_id = f"audio_{uuid.uuid4().hex}"
        self._head = {
            "id": f"{_KIND}-{request_id}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._expires_at = int(time.time()) + TRANSCRIPT_LIFETIME_S
        self._texts: list[str] = []
        self._finals: list[OmniRequestOutput] = []
        self._heard: dict[str, list[str]] = {}

    @property
    def text(self) -> str:
        return "".join(self._texts)

    async def send_whole(self, deltas: _Deltas, exchange: Exchange) -> None:
        with closing(AudioFile(self._format)) as audio, closing(Spool()) as logprobs:
            async for delta in deltas:
                if (samples := self._take(delta)) is not None:
                    await audio.add(samples)
                elif entries := self._logprobs(delta.outputs[0]):
                    logprobs.append((b"," if logprobs else b"") + to_json(entries)[1:-1])
            await exchange.reply(json_pieces(await self._whole(audio, logprobs)))

    async def _whole(self, audio: AudioFile, logprobs: Spool) -> dict[str, Any]:
        content = self.text if self._written else None
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        listed = {"content": LongJson([b"["], logprobs.drain(), [b"]"])}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": listed if self._with_logprobs else None,
            **ending(self._finals),
        }
        if self.spoken:
            message["audio"] = {
                "id": self.audio_id,
                "data": LongJson([b'"'], map(b64encode, await audio.finish()), [b'"']),
                "expires_at": self._expires_at,
                "transcript": self.text,
            }
            choice["audio_metadata"] = self._audio_metadata(audio.num_samples)
        totals = {"usage": self._usage(), "metrics": self._finals[-1].metrics}
        return self._head | {"choices": [choice]} | totals | self._heard

    async def stream(self, deltas: _Deltas, exchange: Exchange) -> None:
        audio = AudioStream(self._format)
        opening: dict[str, Any] = {"role": "assistant", "content": "" if self._written else None}
        if self._has_audio_field:
            opening["audio"] = {"id": self.audio_id, "data": "", "transcript": ""}
        unsent = []
        async for delta in deltas:
            samples = self._take(delta)
            if opening:
                unsent.append(self._event(opening, beside=self._heard))
                opening = {}
            if samples is None:
                unsent.append(self._text_event(delta.outputs[0]))
            elif len(samples) or delta.finished:
                unsent.append(await self._audio_event(audio, samples, delta.finished))
                self.waits_for_audio = False
            if not self.waits_for_audio and unsent:
                await exchange.write(b"".join(unsent))
                unsent.clear()
        if self._has_audio_field:
            last = {"data": "", "transcript": "", "expires_at": self._expires_at}
            unsent.append(self._event({"audio": last}, "audio"))
        metrics = {"metrics": self._finals[-1].metrics}
        unsent.append(self._event({}, beside=metrics, **ending(self._finals)))
        if self._with_usage:
            unsent.append(event(self._head | {"choices": [], "usage": self._usage()}))
        await exchange.end(b"".join(unsent) + END_OF_EVENTS)

    def _take(self, delta: OmniRequestOutput) -> np.ndarray | None:
        """Note a delta. Returns its samples, if it is audio."""
        if delta.finished:
            self._finals.append(delta)
        if delta.heard:
            self._heard = {"heard": delta.heard}
        if (audio := delta.audio) is not None:
            return audio.numpy()
        self._texts.append(delta.text)
        return None

    def _text_event(self, part: CompletionOutput) -> bytes:
        delta: dict[str, Any] = {"content": part.text} if self._written else {}
        if self._has_audio_field:
            delta["audio"] = {"data": "", "transcript": part.text}
        if logprobs := self._logprobs(part):
            return self._event(delta, logprobs={"content": logprobs})
        return self._event(delta) if delta and part.text else b""

    async def _audio_event(self, audio: AudioStream, samples: np.ndarray, last: bool) -> bytes:
        if not self._vllm_style:
            data = await audio.encode_base64(samples, last)
            return (
                self._event({"audio": {"data": data, "transcript": ""}}, "audio") if data else b""
            )
        if not len(samples):
            return b""
        with closing(AudioFile(self._format)) as whole:
            await whole.add(samples)
            file = b"".join(await whole.finish())
        content = await off_loop_if_large(len(file), to_base64, file)
        metadata = self._audio_metadata(len(samples))
        return self._event({"content": content}, "audio", audio_metadata=metadata)

    def _event(
        self, delta: dict[str, Any], modality: str = "text", beside: Any = None, **more: Any
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": None, **more}
        chunk = {**self._head, "choices": [choice], **(beside or {})}
        if self._vllm_style:
            chunk["modality"] = modality
        return event(chunk)

    def _logprobs(self, part: CompletionOutput) -> list[dict[str, Any]]:
        if not self._with_logprobs or not part.logprobs:
            return []
        listed = []
        for token, entries in zip(part.token_ids, part.logprobs, strict=True):
            best = sorted(entries.values(), key=lambda entry: entry.rank)
            top = [_logprob(entry) for entry in best[: self._top_logprobs]]
            listed.append(_logprob(entries[token]) | {"top_logprobs": top})
        return listed

    def _audio_metadata(self, count: int) -> dict[str, Any]:
        layout = {"sample_rate_hz": SAMPLE_RATE, "channels": 1}
        return {"format": self._format, "frame_count": count, **layout}

    def _usage(self) -> dict[str, Any]:
        last = self._finals[-1]
        read, written = last.metrics["num_tokens_in"], last.metrics["num_tokens_out"]
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": last.num_cached_tokens},
        }


def _logprob(entry: Logprob) -> dict[str, Any]:
    token = entry.decoded_token or ""
    # A token that is part of a character cannot be spelled, and its bytes are not known here.
    encoded = None if "\ufffd" in token else list(token.encode())
    return {"token": token, "logprob": max(entry.logprob, _LOWEST_LOGPROB), "bytes": encoded}
