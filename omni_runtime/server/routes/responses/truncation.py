"""`truncation: "auto"`: a conversation that outgrows the context loses its oldest turns."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ....errors import InputError
from ....request.prompts import ParsedPrompt
from ...fan_out import Run
from ...service import Deltas

_PARTS = 4  # Each try drops one of so many, so a long conversation takes few tries.


async def shortened_to_fit(generate: Callable[[ParsedPrompt], Deltas], given: ParsedPrompt) -> Run:
    """Only the first stage knows what fits, and it says so before any model runs."""
    prompt: ParsedPrompt | None = given
    del given
    while prompt:
        try:
            async with generate(prompt) as deltas:
                async for delta in deltas:
                    prompt = None  # It holds the media.
                    yield delta
            return
        except InputError as error:
            if not (error.is_too_long and prompt and (prompt := _without_oldest(prompt))):
                raise


def _without_oldest(parsed: ParsedPrompt) -> ParsedPrompt | None:
    """A turn begins with a user's message, so no call loses its result. System messages stay."""
    messages = parsed.prompt.messages or []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    cut = starts[max(1, len(starts) // _PARTS)]
    kept, counts = [], Counter[str]()
    media: dict[str, list[object]] = {}
    for index, message in enumerate(messages):
        is_kept = index >= cut or message["role"] == "system"
        for kind in (part["type"] for part in message["content"] if part["type"] != "text"):
            if is_kept:
                media.setdefault(kind, []).append(parsed.prompt.media[kind][counts[kind]])
            counts[kind] += 1
        if is_kept:
            kept.append(message)
    return replace(parsed, prompt=replace(parsed.prompt, messages=kept, media=media))
