"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ..outputs import OmniRequestOutput
from ..ticket import Ticket
from .base import OmniBase, PromptInput, SamplingInput, new_request_id


class AsyncOmni(OmniBase):
    """A running pipeline. Calls from any number of tasks share its batches."""

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingInput = None,
        request_id: str = "",
        *,
        sampling_params_list: SamplingInput = None,
        output_modalities: Sequence[str] | None = None,
    ) -> AsyncGenerator[OmniRequestOutput, None]:
        """One request's new text and samples. Cancelling or closing it aborts the request."""
        sampling = self._sampling(sampling_params_list, sampling_params)
        parsed = self._parse(prompt, 0, output_modalities)
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[OmniRequestOutput | None] = asyncio.Queue()

        def sink(_: Ticket, delta: OmniRequestOutput | None) -> None:
            with suppress(RuntimeError):  # The loop has closed, so no one is listening.
                loop.call_soon_threadsafe(deltas.put_nowait, delta)

        ticket = Ticket(request_id or new_request_id(0), 0, sink)
        try:
            self._coordinator.submit(ticket, parsed, sampling)
            while (delta := await deltas.get()) is not None:
                yield delta
            if ticket.error:
                raise ticket.error
        finally:
            self._coordinator.abort([ticket])

    async def abort(self, request_ids: str | Iterable[str]) -> None:
        """End these requests in every stage. Their outputs finish with the reason "abort"."""
        self._abort(request_ids)

    async def status(self) -> dict[str, Any]:
        """Each stage's replicas, their load, and the bytes it has sent."""
        return await asyncio.to_thread(self._coordinator.status)

    async def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine is closed or a stage has no live replica."""
        self._coordinator.check_health()

    async def start_profile(
        self, profile_prefix: str | None = None, stages: Sequence[int] | None = None
    ) -> None:
        """Start a torch trace in these stages, or in all."""
        await asyncio.to_thread(self._start_profile, profile_prefix, stages)

    async def stop_profile(self, stages: Sequence[int] | None = None) -> list[Path]:
        """Write the traces that were being recorded, and return their paths."""
        return await asyncio.to_thread(self._stop_profile, stages)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
