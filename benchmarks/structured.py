"""How many replies under a schema finish and validate, and how fast they are against free ones."""

import argparse
import json
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from jsonschema import Draft202012Validator
from structured_tasks import tasks

from omni_runtime import Omni, SamplingParams

_BATCH, _TIMED_TOKENS = 10, 64


def count_valid(omni: Omni, loop_penalty: float | None) -> None:
    ends, lengths, num_valid = Counter[str](), [], 0
    for name, (schema, prompts) in tasks().items():
        judge = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        params = SamplingParams(structured_outputs={"json": schema}, loop_penalty=loop_penalty)
        replies = [item.outputs[0] for item in omni.generate(prompts, params, use_tqdm=False)]
        finished = [reply.text for reply in replies if reply.finish_reason == "stop"]
        valid = sum(judge.is_valid(json.loads(text)) for text in finished)
        print(f"{name}: {len(finished)} of {len(replies)} finish, and {valid} validate", flush=True)
        ends.update(str(reply.stop_reason or reply.finish_reason) for reply in replies)
        lengths += [len(reply.token_ids) for reply in replies]
        num_valid += valid
    print(
        f"{ends['stop']} of {ends.total()} finish, and {num_valid} of those validate; "
        f"{ends['repetition']} are ended as loops and {ends['length']} reach max_tokens; "
        f"median {statistics.median(lengths)} tokens"
    )


def compare_speed(omni: Omni, batch: int, every: int) -> None:
    """Each free reply is made as long as its constrained twin. The prompts are cached for both."""

    def timed(prompts: list[str], params: SamplingParams) -> tuple[float, list[int]]:
        began = time.perf_counter()
        replies = omni.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - began, [len(item.outputs[0].token_ids) for item in replies]

    seconds, num_tokens = [0.0, 0.0], 0
    for schema, prompts in list(tasks().values())[::every]:
        prompts, form = prompts[:batch], {"json": schema}
        # A batch's replies must be equally long, so all are cut to the shortest.
        _, lengths = timed(
            prompts, SamplingParams(structured_outputs=form, max_tokens=_TIMED_TOKENS)
        )
        length = min(lengths)
        constrained = SamplingParams(structured_outputs=form, max_tokens=length)
        free = SamplingParams(min_tokens=length, max_tokens=length)
        for index, params in enumerate((constrained, free)):
            spent, lengths = timed(prompts, params)
            assert lengths == [length] * batch
            seconds[index] += spent
        num_tokens += length * batch
    print(
        f"{batch} at once: {num_tokens / seconds[0]:.0f} tokens/s constrained and "
        f"{num_tokens / seconds[1]:.0f} free, a ratio of {seconds[1] / seconds[0]:.2f}"
    )


def compare_neighbours(omni: Omni) -> None:
    """A free reply's time beside a constrained one, and beside a free one of the same length."""

    def ask(prompt: str, params: SamplingParams) -> int:
        return len(omni.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids)

    seconds = [0.0, 0.0]
    for schema, (prompt, other, *_) in list(tasks().values())[::2]:
        form = {"json": schema}
        length = ask(other, SamplingParams(structured_outputs=form, max_tokens=_TIMED_TOKENS))
        free = SamplingParams(min_tokens=length, max_tokens=length)
        ask(prompt, SamplingParams(max_tokens=1))
        for index, params in enumerate(
            (SamplingParams(structured_outputs=form, max_tokens=length), free)
        ):
            with ThreadPoolExecutor(1) as pool:
                neighbour, began = pool.submit(ask, other, params), time.perf_counter()
                ask(prompt, free)
                seconds[index] += time.perf_counter() - began
                neighbour.result()
    print(f"beside a constrained reply, a free one has {seconds[1] / seconds[0]:.2f} of its speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--only", choices=("validity", "speed"))
    parser.add_argument("--loop-penalty", type=float, help="0 leaves the model to itself")
    parser.add_argument("--max-threads", type=int)
    args = parser.parse_args()
    threads = {"max_threads": args.max_threads} if args.max_threads else {}
    with Omni(args.model, executor="inline", output_modalities=["text"], **threads) as omni:
        if args.only != "speed":
            count_valid(omni, args.loop_penalty)
        if args.only != "validity":
            compare_speed(omni, 1, every=1)
            compare_speed(omni, _BATCH, every=2)
            compare_neighbours(omni)


if __name__ == "__main__":
    main()
