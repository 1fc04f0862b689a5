"""What a single request pays beyond the model's own passes, and for a long reply.

python benchmarks/cpu_overhead.py

The model's time is that of its embedding, layers, head and choice of a token, in a thinker that
this process drives directly. All else in a request through `Omni` on Ray is the runtime's:
scheduling, detokenising, transport, and any time that these take from the model's threads.
"""

import argparse
import pkgutil
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from cpu_speed import MODEL, NEW_TOKENS, PROMPT_TOKENS, request_seconds, text_only

from omni_runtime.stage import Prompt, Request, SamplingParams, StageContext

SHORT, LONG = 128, 1280
SETTLE_S = 0.1  # The other process's threads spin for a moment after their last step.


class BareModel:
    def __init__(self, quantization: str | None) -> None:
        thinker = pkgutil.resolve_name("omni_stages.thinker:Thinker")
        settings = thinker.Settings(dtype="float32", quantization=quantization)
        self._stage, self._spent = thinker(settings, StageContext(MODEL)), 0.0
        decoder = self._stage._engine.decoder
        engine = pkgutil.resolve_name("omni_runtime.engine.engine")
        parts = [(engine, "embed"), (decoder, "forward"), (decoder, "logits"), (engine, "sample")]
        for owner, name in parts:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            self._spent += time.perf_counter() - began
            return result

        return timed

    def request_seconds(self) -> float:
        prompt = Prompt(token_ids=random.choices(range(100, 40_000), k=PROMPT_TOKENS))
        sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        request, self._spent = Request("bare", sampling, prompt), 0.0
        self._stage.add(request, self._stage.prepare(request))
        while self._stage.has_work():
            self._stage.step()
        return self._spent


def report(quantization: str | None, pairs: int, with_long: bool) -> None:
    name, bare = quantization or "float32", BareModel(quantization)
    with text_only(MODEL, quantization) as omni:
        request_seconds(omni)
        model, whole = [], []
        for _ in range(pairs):  # In turns, so that drift cancels.
            time.sleep(SETTLE_S)
            model.append(bare.request_seconds())
            time.sleep(SETTLE_S)
            whole.append(request_seconds(omni))
        alone, total = statistics.median(model), statistics.median(whole)
        print(
            f"{name}: a request takes {total:.3f} s, and the model {alone:.3f} s; "
            f"the runtime's share is {1 - alone / total:.1%}",
            flush=True,
        )
        if with_long:
            short = statistics.median(request_seconds(omni, 1, SHORT) for _ in range(3)) / SHORT
            long = request_seconds(omni, 1, LONG) / LONG
            print(
                f"{name}: a token takes {1000 * short:.1f} ms in a reply of {SHORT}, and "
                f"{1000 * long:.1f} ms in one of {LONG}: {long / short:.2f}×",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--skip-long", action="store_true")
    args = parser.parse_args()
    for quantization in (None, "int8"):
        report(quantization, args.pairs, not args.skip_long)


if __name__ == "__main__":
    main()
