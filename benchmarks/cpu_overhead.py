"""What a single request pays beyond the model's own work, and for a long reply.

python benchmarks/cpu_overhead.py

The model's time is that of its embedding, layers, head and choice of a token, while the stage
sends nothing. All else in a request through `Omni` on Ray is the runtime's: scheduling,
detokenising, transport, and any time that these take from the model's threads. Both are measured
in one actor, as two copies of the weights can differ in speed by more than the runtime costs.
"""

import argparse
import pkgutil
import statistics
import time
from collections.abc import Callable
from typing import Any

from cpu_speed import MODEL, NEW_TOKENS, random_prompt, request_seconds

from omni_runtime import Omni, SamplingParams
from omni_runtime.stage import Chunk, Request, StageContext

SHORT, LONG = 128, 1280
TIME_THE_MODEL = 20_240_229  # As a seed.
Thinker: Any = pkgutil.resolve_name("omni_stages.thinker:Thinker")


class TimedThinker(Thinker):
    """It runs a marked request all at once, and replies with the model's seconds."""

    def __init__(self, settings: Any, context: StageContext) -> None:
        self._answers: list[Chunk] = []
        super().__init__(settings, context)
        self._spent, decoder = 0.0, self._engine.decoder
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

    def add(self, request: Request, prepared: Any) -> None:
        super().add(request, prepared)
        if request.sampling.seed == TIME_THE_MODEL:
            self.context.share_cores()
            self._spent = 0
            while super().has_work():
                super().step()
            text = str(self._spent)
            self._answers.append(Chunk(request.request_id, text=text, finish_reason="stop"))

    def has_work(self) -> bool:
        return bool(self._answers) or super().has_work()

    def step(self) -> list[Chunk]:
        return [self._answers.pop()] if self._answers else super().step()


def model_seconds(omni: Omni) -> float:
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, seed=TIME_THE_MODEL
    )
    return float(omni.generate(random_prompt(), sampling, use_tqdm=False)[0].text)


def streamed_seconds(omni: Omni) -> float:
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    began = time.perf_counter()
    list(omni.stream(random_prompt(), sampling))
    return time.perf_counter() - began


def report_share(omni: Omni, rounds: int) -> None:
    measures = (model_seconds, request_seconds, streamed_seconds)
    times = [[measure(omni) for measure in measures] for _ in range(rounds)]  # So drift cancels.
    for index, call in ((1, "generate"), (2, "stream")):
        total = statistics.median(each[index] for each in times)
        share = statistics.median(1 - each[0] / each[index] for each in times)
        print(f"  `{call}` takes {total:.3f} s, of which the runtime has {share:.1%}", flush=True)


def report_long_reply(omni: Omni) -> None:
    before, long, after = (request_seconds(omni, 1, n) / n for n in (SHORT, LONG, SHORT))
    short = (before + after) / 2
    print(
        f"  A token takes {1000 * short:.1f} ms in a reply of {SHORT}, and "
        f"{1000 * long:.1f} ms in one of {LONG}: {long / short:.2f}×",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    for quantization in (None, "int8"):
        with Omni(
            MODEL,
            output_modalities=["text"],
            dtype="float32",
            quantization=quantization,
            stage_0_class="cpu_overhead:TimedThinker",
        ) as omni:
            print(quantization or "float32")
            request_seconds(omni)
            report_share(omni, args.rounds)
            report_long_reply(omni)


if __name__ == "__main__":
    main()
