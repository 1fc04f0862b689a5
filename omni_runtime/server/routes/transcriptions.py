"""POST /v1/audio/transcriptions and /v1/audio/translations: the words of an uploaded clip."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ...request.outputs import OmniRequestOutput, join
from ...request.transcript_formats import describe, render
from ..errors import ApiError
from ..service import Service
from ..transport.encoding import END_OF_EVENTS, JSON, event, off_loop_if_large, to_json
from ..transport.exchange import Exchange
from .endings import ending, ending_headers
from .fields import PromptFields, sampling_params

_MAX_FIELDS, _MAX_FIELD_BYTES = 256, 2**16
_SLICE_BYTES = 2**18
_TIMED_BYTES_A_LETTER = 25
_LEVELS = "timestamp_granularities"
_LISTS = (_LEVELS, "languages", "keywords")
_TEXT_TYPES = {"text": "text/plain", "srt": "application/x-subrip", "vtt": "text/vtt"}


class TranscriptionRequest(PromptFields):
    hints: ClassVar = {"chunking_strategy": ("auto",), "include": ()}
    lacking: ClassVar = {"known_speaker_names": (), "known_speaker_references": ()}

    file: bytes
    language: str | None = None
    languages: list[str] = Field(default=[])
    prompt: str | None = None
    keywords: list[str] = Field(default=[])
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ("segment",)
    stream: bool = False
    temperature: float = Field(default=0, ge=0)

    def about_the_clip(self) -> dict[str, Any]:
        """The prompt's keys. Of several languages that it may hold, the right one is detected."""
        language, listed = self.language, set(self.languages)
        if listed and not language:
            language = self.languages[0] if len(listed) == 1 else "auto"
        if listed - {language}:
            self.unheeded.append("languages")
        hint = " ".join(filter(None, [self.prompt, ", ".join(self.keywords)]))
        return {"language": language, "prompt": hint}


async def transcriptions(service: Service, exchange: Exchange, translate: bool = False) -> None:
    service.require_output("text")
    service.require_task("transcribe")
    request = await _read_request(exchange)
    service.resolve_model(request.model)
    exchange.unheeded = request.unheeded
    reply = _Reply(request.response_format, request.timestamp_granularities, translate)
    given = request.prompt_keys() | request.about_the_clip()
    given |= {"transcribe": request.file, "translate": translate}
    given["timestamps"] = request.response_format not in ("json", "text")
    prompt = await service.guarded_prompt(exchange, given)
    sampling = [sampling_params({"temperature": request.temperature})]
    send = reply.stream if request.stream else reply.send_whole
    async with service.generate(exchange, prompt, sampling, "transcription") as deltas:
        del request, given, prompt  # So that only the engine has the clip.
        await send(deltas, exchange)


@dataclass(frozen=True)
class _Reply:
    format: str
    levels: tuple[str, ...]
    is_translation: bool

    async def send_whole(
        self, deltas: AsyncIterator[OmniRequestOutput], exchange: Exchange
    ) -> None:
        whole = join([delta async for delta in deltas])
        body = await off_loop_if_large(_TIMED_BYTES_A_LETTER * len(whole.text), self._body, whole)
        media_type = _TEXT_TYPES.get(self.format)
        media_type = f"{media_type}; charset=utf-8" if media_type else JSON
        await exchange.reply([body], media_type, ending_headers(whole))

    def _body(self, whole: OmniRequestOutput) -> bytes:
        text, transcript, reasons = whole.text, whole.transcript, ending([whole])
        if self.format == "text":
            return f"{text}\n".encode()
        if transcript and self.format in ("srt", "vtt"):
            return render(self.format, text, transcript).encode()
        fields = {"text": text, "usage": _tokens_used(whole)}
        if transcript:
            fields["usage"] = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        if_cut = {} if reasons["finish_reason"] == "stop" else reasons
        return to_json(self._verbose_fields(whole) | fields | if_cut)

    def _verbose_fields(self, output: OmniRequestOutput, first: int = 0) -> dict[str, Any]:
        if self.format != "verbose_json" or not output.transcript:
            return {}
        task = {"task": "translate", "language": "english"} if self.is_translation else {}
        about = describe(output.text, output.transcript, self.levels, first)
        return {"task": "transcribe"} | about | task

    async def stream(self, deltas: AsyncIterator[OmniRequestOutput], exchange: Exchange) -> None:
        texts, num_segments = [], 0
        async for delta in deltas:
            texts.append(delta.text)
            piece: dict[str, Any] = {"type": "transcript.text.delta", "delta": delta.text}
            if heard := delta.transcript:
                times = self._verbose_fields(delta, num_segments)
                piece |= {key: times[key] for key in ("segments", "words") if key in times}
                piece |= {"position": heard.position, "duration": heard.duration}
                num_segments += len(heard.segments)
            if delta.text or heard:
                await exchange.write(event(piece))
        done = {"type": "transcript.text.done", "text": "".join(texts)}
        await exchange.write(event(done | {"usage": _tokens_used(delta)} | ending([delta])))
        await exchange.end(END_OF_EVENTS)


def _tokens_used(final: OmniRequestOutput) -> dict[str, Any]:
    read, written = final.metrics["num_tokens_in"], final.metrics["num_tokens_out"]
    counts = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return {"type": "tokens", **counts}


async def _read_request(exchange: Exchange) -> TranscriptionRequest:
    form = await _read_form(exchange)
    if form.get("response_format") == "diarized_json":
        problem = "this server does not tell speakers apart; ask for verbose_json"
        raise ApiError(problem, "response_format", code="unsupported_parameter")
    if not isinstance(form.get("file", b""), bytes):
        raise ApiError("'file' must be an uploaded file; with curl, write -F file=@PATH", "file")
    request = TranscriptionRequest.read(form)
    if form[_LEVELS] and request.response_format != "verbose_json":
        raise ApiError(f"'{_LEVELS}' needs the response_format verbose_json", _LEVELS)
    if request.stream and request.response_format in ("srt", "vtt"):
        raise ApiError("subtitles come whole; to stream times, ask for verbose_json", "stream")
    return request


async def _read_form(exchange: Exchange) -> dict[str, Any]:
    """A file as its bytes. An empty field counts as not given, and `name[...]` as `name`."""
    if not exchange.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("the body must be multipart/form-data, with the clip as 'file'", status=415)

    async def slices() -> AsyncGenerator[bytes, None]:
        body = exchange.take_body()
        for at in range(0, len(body), _SLICE_BYTES):
            yield body[at : at + _SLICE_BYTES]
            await asyncio.sleep(0)  # Live streams share the loop.

    limits = {"max_files": 1, "max_fields": _MAX_FIELDS, "max_part_size": _MAX_FIELD_BYTES}
    parser = MultiPartParser(exchange.headers, slices(), **limits)
    parser.spool_max_size = len(exchange.body)  # It is in memory already, so no disk is needed.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(f"cannot read the form: {error.message}") from None
    items = [
        (key.partition("[")[0], value.file.read() if isinstance(value, UploadFile) else value)
        for key, value in form.multi_items()
        if value != ""
    ]
    await form.close()
    lists = {name: [value for key, value in items if key == name] or None for name in _LISTS}
    return dict(items) | lists
