"""How often the default model loops and how well it copies, against plain greedy decoding."""

import argparse
import random
import statistics
from pathlib import Path

from omni_runtime import Omni, SamplingParams

_QUESTIONS = Path(__file__).with_name("open_questions.txt")
_SAMPLING = {"default": SamplingParams(), "plain greedy": SamplingParams(repetition_penalty=1)}
_LOOPS_BELOW = 0.6
_FIRST_NAMES = ("Anna", "Bjorn", "Carla", "Dmitri")
_LAST_NAMES = ("Kowalczyk", "Lindqvist", "Mendes")
_ROWS = ("{}: {}", "{} has the number {}.", "- {}, {}", "Call {} on {}.")


def distinct_share(text: str) -> float:
    """Of its runs of four words."""
    words = text.lower().split()
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return len(set(runs)) / len(runs) if runs else 1.0


def copy_tasks() -> list[tuple[str, list[str]]]:
    """Prompts, each with the names and numbers that a copy must hold."""
    rng, tasks = random.Random(0), []
    for index in range(20):
        names = [f"{rng.choice(_FIRST_NAMES)} {rng.choice(_LAST_NAMES)}" for _ in range(5)]
        numbers = ["".join(rng.choices("1100789", k=7)) for _ in names]
        rows = map(_ROWS[index % len(_ROWS)].format, names, numbers)
        tasks.append(("Repeat this text exactly:\n" + "\n".join(rows), names + numbers))
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--sampling", choices=_SAMPLING, nargs="+", default=list(_SAMPLING))
    args = parser.parse_args()
    questions = _QUESTIONS.read_text(encoding="utf-8").splitlines()
    with Omni(args.model, executor="inline", output_modalities=["text"]) as omni:
        for name in args.sampling:
            replies = [item.outputs[0] for item in omni.generate(questions, _SAMPLING[name])]
            shares = [distinct_share(reply.text) for reply in replies]
            ends = [reply.stop_reason or reply.finish_reason for reply in replies]
            print(
                f"{name}: {sum(share < _LOOPS_BELOW for share in shares)} of {len(replies)} loop "
                f"(lowest share {min(shares):.2f}); {ends.count('stop')} end by themselves, "
                f"{ends.count('repetition')} are ended as loops and {ends.count('length')} reach "
                f"max_tokens; median {statistics.median(len(r.token_ids) for r in replies)} tokens"
            )
            prompts, wanted = zip(*copy_tasks(), strict=True)
            copies = zip(omni.generate(prompts, _SAMPLING[name]), wanted, strict=True)
            found = [value in item.text for item, values in copies for value in values]
            print(f"{name}: {sum(found)} of {len(found)} names and numbers are copied")


if __name__ == "__main__":
    main()
