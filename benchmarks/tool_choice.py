"""How well a model chooses and fills in functions, and whether offering them spoils a chat.

    python benchmarks/tool_choice.py HuggingFaceTB/SmolLM2-360M-Instruct [--show]

Half of the prompts need a function. Each of those is then asked again with the right call and a
result, which the reply should pass on. The others are also asked without tools.
"""

import argparse
import json
import re
from collections import Counter
from typing import Any

from tool_prompts import SETS, Case

from omni_runtime import Omni, OmniRequestOutput, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=32)
FIRST_WORDS = SamplingParams(temperature=0, max_tokens=16)
RESULT, IN_RESULT = '{"error": "the battery is flat"}', "battery"


def asked(case: Case) -> list[dict[str, Any]]:
    return [{"role": "user", "content": case[0]}]


def answered(case: Case) -> list[dict[str, Any]]:
    call = {"id": "1", "name": case[1], "arguments": case[2]}
    return [
        *asked(case),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": RESULT},
    ]


def has_arguments(reply: OmniRequestOutput, wanted: dict[str, Any]) -> bool:
    if reply.outputs[0].finish_reason != "tool_calls":
        return False
    given = json.loads(reply.tool_calls[0].arguments)
    return all(
        value in given[key].lower() if isinstance(value, str) else value == given[key]
        for key, value in wanted.items()
    )


def says(reply: OmniRequestOutput, pattern: str) -> bool:
    return not reply.tool_calls and bool(re.search(pattern, reply.text.lower()))


def score(omni: Omni, tools: list[Any], cases: list[Case], show: bool) -> Counter[str]:
    def replies(
        chats: list[Any], offered: list[Any], params: SamplingParams = GREEDY
    ) -> list[OmniRequestOutput]:
        prompts = [{"messages": messages, "tools": offered} for messages in chats]
        # The first goes alone, so that the others find the tools in the prefix cache.
        batches = (
            omni.generate(part, params, use_tqdm=False) for part in (prompts[:1], prompts[1:])
        )
        found = [reply for batch in batches for reply in batch]
        for messages, reply in zip(chats, found, strict=True) if show else ():
            calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls]
            print(f"{messages[0]['content']} -> {reply.text!r} {' '.join(calls)}")
        return found

    counts = Counter[str]()
    needy, plain = [case for case in cases if case[1]], [case for case in cases if not case[1]]
    for case, reply in zip(needy, replies([*map(asked, needy)], tools), strict=True):
        is_right = [call.name for call in reply.tool_calls] == [case[1]]
        counts["needs a function: called that one, once"] += is_right
        counts["needs a function: and with the right arguments"] += is_right and has_arguments(
            reply, case[2]
        )
    for reply in replies([*map(answered, needy)], tools, FIRST_WORDS):
        counts["after the result: passed it on"] += says(reply, IN_RESULT)
    for case, reply in zip(plain, replies([*map(asked, plain)], tools), strict=True):
        counts["needs none: called none"] += not reply.tool_calls
        counts["needs none: answered well"] += says(reply, case[2])
    for case, reply in zip(plain, replies([*map(asked, plain)], []), strict=True):
        counts["needs none: answered well when offered no tools"] += says(reply, case[2])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--show", action="store_true", help="print each reply")
    parser.add_argument("--max-threads", type=int)
    args = parser.parse_args()
    totals = Counter[str]()
    options = {"output_modalities": ["text"], "max_threads": args.max_threads}
    with Omni(args.model, executor="inline", **options) as omni:
        for tools, cases in SETS:
            totals.update(score(omni, tools, cases, args.show))
    half = sum(len(cases) for _, cases in SETS) // 2
    for name, count in totals.items():
        print(f"{count:3} of {half}  {name}")


if __name__ == "__main__":
    main()
