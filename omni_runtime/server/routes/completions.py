"""POST /v1/completions: text that goes on from a prompt, with no chat template."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from typing import Any, ClassVar

from pydantic import Field

from ...request.outputs import OmniRequestOutput
from ...request.sampling_params import SamplingParams
from ..errors import ApiError, unsupported
from ..service import Service
from ..transport.encoding import END_OF_EVENTS, LongJson, event, json_pieces
from ..transport.exchange import Exchange
from ..transport.spool import SpooledList
from .choices import Choice, Usage, logprobs_of
from .reply_fields import MAX_CHOICES, ReplyFields, structured_outputs, varied

_Deltas = AsyncIterator[OmniRequestOutput]
_KIND = "cmpl"
_USUAL_MAX_TOKENS = 16  # As OpenAI's and vLLM's.
_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionRequest(ReplyFields):
    ignored: ClassVar = frozenset({"request_id"})
    lacking: ClassVar = {"suffix": ("",)}

    prompt: str | list[Any] = Field(min_length=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    best_of: int = 1
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=20)
    response_format: dict[str, Any] = Field(default={})

    def prompts(self) -> list[Any]:
        """Each is a text, or else meant as token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"the prompts may have {MAX_CHOICES} replies in all", "prompt")
        is_text = all(isinstance(prompt, str) for prompt in prompts)
        if self.echo and (self.logprobs is not None or not is_text):
            raise unsupported("echo", "it goes only with text prompts, and without 'logprobs'")
        return prompts

    def sampling(self) -> list[SamplingParams]:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for 'n' replies with 'logprobs', and choose")
        form = structured_outputs(self.response_format, "response_format")
        sampling = self.sampling_with(logprobs=self.logprobs, structured_outputs=form)
        if sampling[0].max_tokens is None:
            sampling[0].max_tokens = max(_USUAL_MAX_TOKENS, sampling[0].min_tokens)
        return sampling


async def completions(service: Service, exchange: Exchange) -> None:
    service.require_output("text")
    request = await service.read_request(exchange, CompletionRequest)
    given = request.prompts()
    reply = _Reply(request, given, exchange.id)
    sampling = varied(request.sampling(), service.usual_sampling, request.n)
    service.reserve(exchange, len(reply.choices))
    keys = request.prompt_keys() | {"modalities": ["text"]}
    prompts = [await service.guarded_prompt(exchange, keys | _verbatim(each)) for each in given]
    send = reply.stream if request.stream else reply.send_whole
    async with service.generate_choices(exchange, prompts, sampling, _KIND) as deltas:
        del request, given, prompts, keys
        await send(deltas, exchange)


def _verbatim(prompt: Any) -> dict[str, Any]:
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}


class _Reply:
    def __init__(self, request: CompletionRequest, prompts: list[Any], request_id: str) -> None:
        self._per_prompt, self._num_logprobs = request.n, request.logprobs
        self._with_usage = request.stream_options.include_usage
        each_own = [prompt for prompt in prompts for _ in range(request.n)]
        self.choices = [Choice(index) for index in range(len(each_own))]
        self._echoes = [prompt if request.echo else "" for prompt in each_own]
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in each_own]
        self._head = {
            "id": f"{_KIND}-{request_id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def send_whole(self, deltas: _Deltas, exchange: Exchange) -> None:
        with ExitStack() as stack:
            spools = [
                {key: stack.enter_context(closing(SpooledList())) for key in _LOGPROB_LISTS}
                for _ in self.choices
            ]
            async for delta in deltas:
                self.choices[delta.index].take(delta)
                for key, values in (self._logprobs(delta) or {}).items():
                    spools[delta.index][key].extend(values)
            entries = []
            for choice, echo, lists in zip(self.choices, self._echoes, spools, strict=True):
                logprobs = {key: LongJson(values) for key, values in lists.items()}
                entry = {"index": choice.index, "text": echo + _all_text(choice), **choice.ending}
                entry["logprobs"] = None if self._num_logprobs is None else logprobs
                entries.append(entry)
            await exchange.reply(json_pieces(self._head | {"choices": entries} | self._usage()))

    async def stream(self, deltas: _Deltas, exchange: Exchange) -> None:
        async for delta in deltas:
            choice = self.choices[delta.index]
            choice.take(delta)
            echo, self._echoes[choice.index] = self._echoes[choice.index], ""
            entry = {"index": choice.index, "text": echo + _all_text(delta)}
            entry |= {"logprobs": self._logprobs(delta), "finish_reason": None}
            if entry["text"] or entry["logprobs"] or delta.finished:
                entry |= choice.ending if delta.finished else {}
                await exchange.write(event(self._head | {"choices": [entry]}))
        totals = event(self._head | {"choices": []} | self._usage()) if self._with_usage else b""
        await exchange.end(totals + END_OF_EVENTS)

    def _logprobs(self, delta: OmniRequestOutput) -> dict[str, list[Any]] | None:
        lists: dict[str, list[Any]] = {key: [] for key in _LOGPROB_LISTS}
        for drawn in logprobs_of(delta.outputs[0], self._num_logprobs):
            best = {entry["token"]: entry["logprob"] for entry in (*drawn["top_logprobs"], drawn)}
            values = drawn["token"], drawn["logprob"], best, self._offsets[delta.index]
            for key, value in zip(_LOGPROB_LISTS, values, strict=True):
                lists[key].append(value)
            self._offsets[delta.index] += len(drawn["token"])
        return lists if lists["tokens"] else None

    def _usage(self) -> dict[str, Any]:
        return {"usage": Usage.of(self.choices, self._per_prompt).of_completion()}


def _all_text(written: Choice | OmniRequestOutput) -> str:
    """This route has no other place for a thinking model's reasoning."""
    return written.reasoning + written.text
