"""Time to the first token of a second turn over a 1,000-token history, with the cache on and off.

python benchmarks/prefix_cache.py
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from typing import Any

from omni_runtime import Omni, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
NUM_ENTRIES, REPLY_TOKENS = 33, 48
PORTS = ("Lisbon", "Bergen", "Naples", "Dublin", "Gdansk", "Marseille", "Hamburg")
CARGOES = ("timber", "salt", "wool", "olive oil", "copper")
FOLLOW_UP = "Thank you. Which of those ships carried the most, and where did it come from?"


@dataclass(frozen=True)
class Turn:
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int
    text: str
    token_ids: list[int]


def harbour_log(number: int) -> str:
    """Each begins differently, so a conversation finds no pages but its own."""
    entries = [
        f"On day {day + 1} a ship from {PORTS[(day + number) % len(PORTS)]} unloaded "
        f"{17 * day + number + 3} crates of {CARGOES[day % len(CARGOES)]}, and left again on the "
        "evening tide."
        for day in range(NUM_ENTRIES)
    ]
    return f"Log {number} of the harbour. {' '.join(entries)}\nDescribe the harbour's trade."


def take_turn(omni: Omni, messages: list[dict[str, Any]], tokens: int) -> Turn:
    sampling = SamplingParams(temperature=0, min_tokens=tokens, max_tokens=tokens)
    began = time.perf_counter()
    stream = omni.stream({"messages": messages}, sampling)
    first = next(stream)
    seconds = time.perf_counter() - began
    deltas = [first, *stream]
    return Turn(
        seconds,
        len(first.prompt_token_ids or ()),
        first.num_cached_tokens,
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.outputs[0].token_ids],
    )


def converse(omni: Omni, number: int) -> tuple[Turn, Turn]:
    messages = [{"role": "user", "content": harbour_log(number)}]
    first = take_turn(omni, messages, REPLY_TOKENS)
    messages += [
        # The template puts back the space with which the reply began.
        {"role": "assistant", "content": first.text.strip()},
        {"role": "user", "content": FOLLOW_UP},
    ]
    return first, take_turn(omni, messages, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--conversations", type=int, default=5)
    args = parser.parse_args()
    seconds, replies = {}, {}
    for on in (False, True):
        with Omni(args.model, output_modalities=["text"], enable_prefix_caching=on) as omni:
            take_turn(omni, [{"role": "user", "content": "Say hello."}], 4)
            turns = [converse(omni, number) for number in range(args.conversations)]
        seconds[on] = statistics.median(second.first_token_s for _, second in turns)
        replies[on] = [turn.token_ids for pair in turns for turn in pair]
        first, second = turns[-1]
        print(
            f"Cache {'on' if on else 'off'}: first token of the second turn after "
            f"{seconds[on]:.3f} s. History {first.prompt_tokens + REPLY_TOKENS} tokens, "
            f"prompt {second.prompt_tokens}, cached {second.cached_tokens}",
            flush=True,
        )
    same = sum(ours == theirs for ours, theirs in zip(replies[True], replies[False], strict=True))
    ratio = seconds[False] / seconds[True]
    print(f"{ratio:.1f}x sooner. {same} of {len(replies[True])} replies are the same")


if __name__ == "__main__":
    main()
