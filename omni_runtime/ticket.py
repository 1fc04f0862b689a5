"""One request as the caller's process tracks it."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .errors import InputError
from .hosts.messages import Hop
from .outputs import CompletionOutput, OmniRequestOutput, audio_output
from .stage import SAMPLE_RATE, Chunk, Logprob


@dataclass(eq=False)
class Ticket:
    request_id: str
    index: int
    sink: Callable[["Ticket", OmniRequestOutput | None], None]
    """Gets each delta, then None when the request has ended. It must not block."""
    prompt_text: str | None = None
    route: list[Hop] = field(default_factory=list)
    unfinished: dict[int, str] = field(default_factory=dict)
    """The output type of each stage that still owes the caller a last chunk."""
    usage: dict[int, dict[str, float]] = field(default_factory=dict)
    """What each stage that has finished reported of its work."""
    error: Exception | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The id that stages see. Callers may reuse theirs, while late chunks are still under way."""

    _began: float = field(default_factory=time.perf_counter)
    _prompt_token_ids: list[int] | None = None
    _prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    _first_ms: dict[str, float] = field(default_factory=dict)
    _num_cached_tokens: int = 0
    _text_tokens: int = 0
    _audio_samples: int = 0

    def deliver(self, stage_id: int, chunk: Chunk, usage: dict[int, dict[str, float]]) -> None:
        """Turn a stage's chunk into a delta for the caller."""
        output_type = self.unfinished[stage_id]
        self.usage |= usage
        self._prompt_token_ids = chunk.prompt_token_ids or self._prompt_token_ids
        self._prompt_logprobs = chunk.prompt_logprobs or self._prompt_logprobs
        self._num_cached_tokens = chunk.num_cached_tokens or self._num_cached_tokens
        part = CompletionOutput(
            text=chunk.text,
            token_ids=list(chunk.token_ids),
            logprobs=chunk.logprobs,
            finish_reason=chunk.finish_reason,
            stop_reason=chunk.stop_reason,
        )
        samples = 0
        if output_type == "audio":
            part.multimodal_output = audio_output([] if chunk.audio is None else [chunk.audio])
            samples = len(part.multimodal_output["audio"])
            self._audio_samples += samples
        else:
            self._text_tokens += len(chunk.token_ids)
        if samples or chunk.text:
            self._first_ms.setdefault(f"first_{output_type}_ms", self._elapsed_ms())
        elif not chunk.token_ids and not chunk.last:
            return
        delta = OmniRequestOutput(
            self.request_id,
            self.index,
            output_type,
            [part],
            finished=chunk.last,
            stage_id=stage_id,
            replica_id=next(hop.replica for hop in self.route if hop.stage_id == stage_id),
            prompt=self.prompt_text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            num_cached_tokens=self._num_cached_tokens,
        )
        if chunk.last:
            del self.unfinished[stage_id]
            delta.metrics = self.metrics()
            delta.stage_durations = {
                f"stage_{other}_gen_ms": used["gen_ms"] for other, used in self.usage.items()
            }
            delta.peak_memory_mb = self.usage.get(stage_id, {}).get("peak_memory_mb", 0.0)
        self.sink(self, delta)

    def metrics(self) -> dict[str, Any]:
        return {
            "num_tokens_in": len(self._prompt_token_ids or ()),
            "num_tokens_out": int(self.usage.get(0, {}).get("num_tokens_out", self._text_tokens)),
            "audio_duration_s": self._audio_samples / SAMPLE_RATE,
            **self._first_ms,
            "e2e_ms": self._elapsed_ms(),
            "stage_metrics": {str(stage_id): used for stage_id, used in self.usage.items()},
        }

    def _elapsed_ms(self) -> float:
        return 1000 * (time.perf_counter() - self._began)

    def failed_output(self, text_so_far: str) -> OmniRequestOutput:
        return OmniRequestOutput(
            self.request_id,
            self.index,
            "text",
            [CompletionOutput(text=text_so_far, finish_reason="error")],
            finished=True,
            prompt=self.prompt_text,
            error=str(self.error),
            error_type=type(self.error).__name__,
            error_status_code=400 if isinstance(self.error, InputError) else 500,
        )
