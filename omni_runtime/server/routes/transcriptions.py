"""POST /v1/audio/transcriptions: the words of an uploaded clip."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ..errors import ApiError
from ..service import Service
from ..transport.encoding import END_OF_EVENTS, JSON, event, to_json
from ..transport.exchange import Exchange
from .endings import ending, ending_headers
from .fields import PromptFields, sampling_params

_MAX_FIELDS, _MAX_FIELD_BYTES = 32, 2**16
_SLICE_BYTES = 2**18
_TIMED_FORMATS = ("srt", "vtt", "verbose_json", "diarized_json")


class TranscriptionRequest(PromptFields):
    lacking: ClassVar = {
        "prompt": (),
        "chunking_strategy": ("auto",),
        **dict.fromkeys(("include", "timestamp_granularities", "keywords", "languages"), ()),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), ()),
    }

    file: bytes
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    stream: bool = False
    temperature: float = Field(default=0, ge=0)


async def transcriptions(service: Service, exchange: Exchange) -> None:
    service.require_output("text")
    service.require_task("transcribe")
    request = await _read_request(exchange)
    service.check_model(request.model)
    given = request.prompt_keys() | {"transcribe": request.file, "language": request.language}
    prompt = await service.guarded_prompt(exchange, given)
    sampling = [sampling_params({"temperature": request.temperature})]
    delivery, texts = "stream" if request.stream else request.response_format, []
    async with service.generate(exchange, prompt, sampling, "transcription") as deltas:
        del request, given, prompt  # So that only the engine has the clip.
        async for delta in deltas:
            texts.append(delta.text)
            if delivery == "stream" and delta.text:
                await exchange.write(event({"type": "transcript.text.delta", "delta": delta.text}))
    text, reasons, headers = "".join(texts), ending([delta]), ending_headers(delta)
    if delivery == "stream":
        done = {"type": "transcript.text.done", "text": text} | reasons
        await exchange.write(event(done))
        await exchange.end(END_OF_EVENTS)
    elif delivery == "text":
        await exchange.reply([f"{text}\n".encode()], "text/plain; charset=utf-8", headers)
    else:
        if_cut = {} if reasons["finish_reason"] == "stop" else reasons
        await exchange.reply([to_json({"text": text} | if_cut)], JSON, headers)


async def _read_request(exchange: Exchange) -> TranscriptionRequest:
    form = await _read_form(exchange)
    if form.get("response_format") in _TIMED_FORMATS:
        problem = f"{form['response_format']} needs time stamps, which this server does not make"
        raise ApiError(
            f"{problem}; ask for json or text", "response_format", code="unsupported_parameter"
        )
    if not isinstance(form.get("file", b""), bytes):
        raise ApiError("'file' must be an uploaded file; with curl, write -F file=@PATH", "file")
    return TranscriptionRequest.read(form)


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
    values = {
        key.partition("[")[0]: value.file.read() if isinstance(value, UploadFile) else value or None
        for key, value in form.multi_items()
    }
    await form.close()
    return values
