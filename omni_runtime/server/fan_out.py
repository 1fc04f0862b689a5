"""Several replies for one client, as one run of deltas."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from ..request.outputs import OmniRequestOutput

Run = AsyncGenerator[OmniRequestOutput, None]


async def merged(runs: list[Run], per_prompt: int) -> Run:
    """Each delta's `index` is its run's. The first error ends them all.

    A prompt's further runs start at its first delta, and so find it and its media cached.
    """
    # With one place, a client that is behind holds back every run.
    arrivals: asyncio.Queue[OmniRequestOutput | Exception | None] = asyncio.Queue(1)
    prompt_is_read = [asyncio.Event() for _ in runs[::per_prompt]]

    async def pass_on(index: int, run: Run) -> None:
        is_read = prompt_is_read[index // per_prompt]
        try:
            async with aclosing(run):
                if index % per_prompt:
                    await is_read.wait()
                async for delta in run:
                    is_read.set()
                    await arrivals.put(replace(delta, index=index))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    tasks = [asyncio.create_task(pass_on(*numbered)) for numbered in enumerate(runs)]
    try:
        for _ in runs:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
