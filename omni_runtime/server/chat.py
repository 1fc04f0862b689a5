"""POST /v1/chat/completions: the reply, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from ..outputs import CompletionOutput, OmniRequestOutput
from ..stage import SAMPLE_RATE, Logprob
from .audio_formats import AudioStream, encode_file
from .chat_request import ChatRequest
from .exchange import Exchange
from .service import Service
from .transcripts import LIFETIME_S
from .wire import END_OF_EVENTS, event, off_loop_if_large, to_base64, to_json

_Deltas = AsyncIterator[OmniRequestOutput]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


async def chat_completions(service: Service, exchange: Exchange) -> None:
    size = len(exchange.body)
    request = await off_loop_if_large(size, ChatRequest.from_body, exchange.body)
    service.check_model(request.model)
    reply, sampling = _Reply(service, request), request.sampling()
    prompt = await service.guarded_prompt(
        request.prompt(reply.outputs, service.transcripts),
        size,
        request.audio.voice or request.voice,
        request.audio.ref_audio or request.ref_audio,
    )
    async with service.generate(prompt, sampling, reply.id) as deltas:
        try:
            if request.stream:
                # Only a later stage can refuse a clip, and that should still be a 400.
                await reply.stream(deltas, exchange, wait_for_audio=isinstance(prompt.voice, bytes))
            else:
                await exchange.reply(await reply.whole(deltas))
        finally:  # A reply that its listener cut short belongs to the history too.
            if reply.spoken and exchange.media_type:
                service.transcripts.keep(reply.audio_id, reply.text)


class _Reply:
    def __init__(self, service: Service, request: ChatRequest) -> None:
        self._request = request
        self._vllm_style = service.settings.response_style == "vllm-omni"
        asked = request.modalities or (service.output_types if self._vllm_style else ["text"])
        for kind in asked:
            service.require_output(kind, "modalities")
        self.spoken, self._written = "audio" in asked, "text" in asked
        # Speech comes with its transcript.
        self.outputs: list[str] = list(service.output_types) if self.spoken else ["text"]
        raw = request.stream and not self._vllm_style
        self._format = request.audio.format or ("pcm16" if raw else "wav")
        self.id, self.audio_id = f"chatcmpl-{uuid.uuid4().hex}", f"audio_{uuid.uuid4().hex}"
        self._head = {
            "id": self.id,
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": request.model or service.model_names[0],
        }
        self._expires_at = int(time.time()) + LIFETIME_S
        self._texts: list[str] = []
        self._finals: list[OmniRequestOutput] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    async def whole(self, deltas: _Deltas) -> bytes:
        pieces, logprobs = [], []
        async for delta in deltas:
            if (samples := self._take(delta)) is not None:
                pieces.append(samples)
            else:
                logprobs += self._logprobs(delta.outputs[0])
        content = self.text if self._written else None
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": logprobs} if self._request.logprobs else None,
            "finish_reason": self._finish_reason(),
        }
        data = await encode_file(pieces, self._format) if self.spoken else b""
        if self.spoken:
            message["audio"] = {
                "id": self.audio_id,
                "data": await off_loop_if_large(len(data), to_base64, data),
                "expires_at": self._expires_at,
                "transcript": self.text,
            }
            choice["audio_metadata"] = self._audio_metadata(sum(map(len, pieces)))
        totals = {"usage": self._usage(), "metrics": self._finals[-1].metrics}
        body = self._head | {"choices": [choice]} | totals
        return await off_loop_if_large(len(data), to_json, body)

    async def stream(self, deltas: _Deltas, exchange: Exchange, wait_for_audio: bool) -> None:
        audio = AudioStream(self._format)
        opening: dict[str, Any] = {"role": "assistant", "content": "" if self._written else None}
        own_audio = self.spoken and not self._vllm_style
        if own_audio:
            opening["audio"] = {"id": self.audio_id, "data": "", "transcript": ""}
        unsent = [self._event(opening)]
        async for delta in deltas:
            if (samples := self._take(delta)) is None:
                unsent.append(self._text_event(delta.outputs[0]))
            elif len(samples) or delta.finished:
                unsent.append(await self._audio_event(audio, samples, delta.finished))
                wait_for_audio = False
            if not wait_for_audio and unsent:
                await exchange.write(b"".join(unsent))
                unsent.clear()
        if own_audio:
            closing = {"data": "", "transcript": "", "expires_at": self._expires_at}
            unsent.append(self._event({"audio": closing}, "audio"))
        metrics = self._finals[-1].metrics
        unsent.append(self._event({}, finish_reason=self._finish_reason(), metrics=metrics))
        if self._request.stream_options.include_usage:
            unsent.append(event(self._head | {"choices": [], "usage": self._usage()}))
        await exchange.end(b"".join(unsent) + END_OF_EVENTS)

    def _take(self, delta: OmniRequestOutput) -> np.ndarray | None:
        """Note a delta. Returns its samples, if it is audio."""
        if delta.finished:
            self._finals.append(delta)
        if (audio := delta.audio) is not None:
            return audio.numpy()
        self._texts.append(delta.text)
        return None

    def _text_event(self, part: CompletionOutput) -> bytes:
        delta: dict[str, Any] = {"content": part.text} if self._written else {}
        if self.spoken and not self._vllm_style:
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
        file = await encode_file([samples], self._format)
        content = await off_loop_if_large(len(file), to_base64, file)
        metadata = self._audio_metadata(len(samples))
        return self._event({"content": content}, "audio", audio_metadata=metadata)

    def _event(
        self, delta: dict[str, Any], modality: str = "text", metrics: Any = None, **more: Any
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": None, **more}
        chunk = {**self._head, "choices": [choice]}
        if self._vllm_style:
            chunk["modality"] = modality
        if metrics:
            chunk["metrics"] = metrics
        return event(chunk)

    def _logprobs(self, part: CompletionOutput) -> list[dict[str, Any]]:
        if not self._request.logprobs or not part.logprobs:
            return []
        listed = []
        for token, entries in zip(part.token_ids, part.logprobs, strict=True):
            best = sorted(entries.values(), key=lambda entry: entry.rank)
            top = [_logprob(entry) for entry in best[: self._request.top_logprobs]]
            listed.append(_logprob(entries[token]) | {"top_logprobs": top})
        return listed

    def _audio_metadata(self, count: int) -> dict[str, Any]:
        layout = {"sample_rate_hz": SAMPLE_RATE, "channels": 1}
        return {"format": self._format, "frame_count": count, **layout}

    def _finish_reason(self) -> str:
        ended = all(final.outputs[0].finish_reason == "stop" for final in self._finals)
        return "stop" if ended else "length"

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
