"""The engine as the routes see it: admission, names, voices and guarded prompts."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ..api.async_omni import AsyncOmni
from ..errors import suggest
from ..outputs import OmniRequestOutput
from ..prompts import ParsedPrompt
from ..sampling_params import SamplingParams
from .client_media import ClientMedia
from .errors import ApiError
from .metrics import Metrics
from .settings import ServerSettings
from .transcripts import Transcripts
from .wire import off_loop_if_large

# OpenAI's own names. Its clients must give one.
_STOCK_VOICES = frozenset(
    "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_NAMES_A_CLIP = re.compile(r"/|(data|https?|file):", re.IGNORECASE)


class Service:
    def __init__(self, omni: AsyncOmni, settings: ServerSettings) -> None:
        self.omni, self.settings = omni, settings
        config, stages = omni._config, omni.stage_configs
        self.model_names = list(settings.served_model_name) or [stages[0].model or config.path.stem]
        self.output_types = [stage.final_output_type for stage in stages if stage.final_output_type]
        self.voices = omni.voices
        self.created = int(time.time())
        self.transcripts = Transcripts()
        self.stopped = False
        self._max_requests = config.pipeline.max_requests
        self._in_flight: set[asyncio.Task[None]] = set()
        self._asking: asyncio.Task[dict[str, Any]] | None = None
        self.metrics = Metrics(self.model_names[0], stages, lambda: len(self._in_flight))

    def admit(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        if len(self._in_flight) >= self._max_requests:
            raise ApiError(
                f"the server is at its limit of {self._max_requests} requests (max_requests); "
                "try again shortly",
                status=429,
                code="too_many_requests",
            )
        task = asyncio.create_task(work())
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return task

    def stop(self) -> None:
        """End the requests that are still under way, each with an error."""
        self.stopped = True
        for task in self._in_flight:
            task.cancel()

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            served = ", ".join(f"'{own}'" for own in self.model_names)
            message = f"there is no model '{name[:200]}' here; this server has {served}"
            raise ApiError(message, "model", 404, "model_not_found")

    def require_output(self, kind: str, param: str | None = None) -> None:
        if kind not in self.output_types:
            raise ApiError(
                f"this server makes no {kind}: it was started for "
                f"{' and '.join(self.output_types)} only",
                param,
                code="unsupported_by_pipeline",
            )

    def require_task(self, task: str) -> None:
        if task not in self.omni._tasks:
            problem = f"this server cannot {task}: its pipeline's first stage has no such task"
            raise ApiError(problem, code="unsupported_by_pipeline")

    async def status(self) -> dict[str, Any]:
        """Callers share one round of questions, which a frozen stage can hold up for seconds."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self.omni.status())
        return await asyncio.shield(self._asking)

    async def guarded_prompt(
        self,
        prompt: Mapping[str, Any],
        body_bytes: int,
        voice: str | Mapping[Any, str] | None = None,
        ref_audio: str | None = None,
    ) -> ParsedPrompt:
        """Its media are bytes, and its voice is bytes or one of the stages' own names."""
        parsed = await off_loop_if_large(body_bytes, self.omni._parse, prompt, 0)
        media = ClientMedia(self.settings, body_bytes)
        if "audio" in (parsed.modalities or ()):
            # Set after parsing, which would take a name for a file in the working directory.
            parsed = replace(parsed, voice=await self._voice(voice, ref_audio, media))
        if parsed.prompt.media:
            parsed = replace(parsed, prompt=await media.resolve(parsed.prompt))
        return parsed

    async def _voice(
        self, voice: str | Mapping[Any, str] | None, ref_audio: str | None, media: ClientMedia
    ) -> str | bytes | None:
        if ref_audio:
            return await media.read(ref_audio, "ref_audio")
        name = voice.get("id") if isinstance(voice, Mapping) else voice
        if not name or name in self.voices:
            return name or None
        if _NAMES_A_CLIP.match(name):
            return await media.read(name, "voice")
        name = name[:200]
        if own := next((own for own in self.voices if own.casefold() == name.casefold()), None):
            return own
        if name.lower() in _STOCK_VOICES:
            return None
        hint = suggest(name, self.voices or ["default"])
        raise ApiError(f"there is no voice '{name}'; {hint}", "voice", code="voice_not_found")

    def generate(
        self, prompt: ParsedPrompt, sampling: list[SamplingParams], request_id: str
    ) -> aclosing[AsyncGenerator[OmniRequestOutput, None]]:
        """The request's deltas. Leaving the context early aborts it in every stage."""
        given: Any = prompt
        deltas = self.omni.generate(given, None, request_id, sampling_params_list=sampling)
        return aclosing(self.metrics.observed(deltas))
