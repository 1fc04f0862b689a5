"""What the HTTP service costs and how it scales, measured with `omni-runtime bench --url`.

  real      HTTP against the Python API, on the default pipeline's real weights
  sleeping  on stages that only sleep as a GPU would compute (sleeping.yaml): 256 streams with one
            replica of the slowest and with four, HTTP against the API, and the gateway's CPU time

Run it with nothing else running. On two cores each part takes about two minutes.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from omni_runtime import Omni, SamplingParams

COMMAND = (sys.executable, "-m", "omni_runtime")
SLEEPING = str(Path(__file__).with_name("sleeping.yaml"))
STREAMS = 256
MANY_STREAMS = f"--concurrency {STREAMS} --output-tokens 24 40"
TOKENS_PER_AUDIO_S = 25 / 8  # The sleeping talker's rate of speech.
Report = dict[str, Any]


@dataclass
class Server:
    process: subprocess.Popen[str]

    @cached_property
    def url(self) -> str:
        """Waits until it has started."""
        for line in self.process.stdout or ():
            if ready := re.match(r"Serving .* at (\S+)", line):
                return ready[1]
        raise SystemExit("the server did not start")

    def bench(self, flags: str) -> Report:
        """The command's report, and the CPU time that the gateway took meanwhile."""
        command = [*COMMAND, "bench", "--url", self.url, *flags.split(), "--json"]
        with tempfile.TemporaryDirectory() as folder:
            path, before = Path(folder) / "report.json", self._cpu_s()
            subprocess.run([*command, str(path)], check=True, stdout=subprocess.DEVNULL)
            return json.loads(path.read_text("utf-8")) | {"gateway_cpu_s": self._cpu_s() - before}

    def _cpu_s(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system


@contextmanager
def serve(deploy_config: str, *flags: str) -> Iterator[Server]:
    command = [*COMMAND, "serve", "--port", "0", "--deploy-config", deploy_config, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def through_the_api(omni: Omni, like: Report) -> Report:
    """The requests of a `bench` report again, each on a thread, as `bench` without --url runs them.

    That command would load the pipeline for each round, and leave minutes between the two sides.
    """

    def one(request: Report) -> Report:
        tokens = request["tokens"]
        sampling = SamplingParams(temperature=0, min_tokens=tokens, max_tokens=tokens)
        began, first_audio_s, audio_s = time.perf_counter(), None, 0.0
        for delta in omni.stream(request["prompt"], sampling):
            if delta.audio is not None and delta.sample_rate and len(delta.audio):
                first_audio_s = first_audio_s or time.perf_counter() - began
                audio_s += len(delta.audio) / delta.sample_rate
        return {"first_audio_s": first_audio_s, "audio_s": audio_s}

    one({"prompt": "Say hello.", "tokens": 8})  # Warm-up, as `bench` has.
    with ThreadPoolExecutor(like["concurrency"]) as pool:
        began = time.perf_counter()
        requests = list(pool.map(one, like["requests"]))
        wall_s = time.perf_counter() - began
    return {"requests": requests, "audio_s_per_s": sum(r["audio_s"] for r in requests) / wall_s}


def alternate(server: Server, omni: Omni, flags: str, rounds: int) -> list[tuple[Report, Report]]:
    """Pairs of HTTP and API runs, in the order AB BA AB, so that the machine's drift cancels."""
    pairs: list[tuple[Report, Report]] = []
    for index in range(rounds):
        api = through_the_api(omni, pairs[0][0]) if index % 2 else None
        http = server.bench(flags)
        pairs.append((http, api or through_the_api(omni, http)))
    return pairs


def print_overhead(
    alone: list[tuple[Report, Report]], together: list[tuple[Report, Report]]
) -> None:
    print("| Figure | HTTP | Python API | Median of the pairs (quartiles) | Target |")
    print("|---|---|---|---|---|")
    pairs = [
        (1000 * ours["first_audio_s"], 1000 * theirs["first_audio_s"])
        for http, api in alone
        for ours, theirs in zip(http["requests"], api["requests"], strict=True)
    ]
    row("First audio, ms", pairs, [http - api for http, api in pairs], "ms added", 20)
    pairs = [(http["audio_s_per_s"], api["audio_s_per_s"]) for http, api in together]
    row("Audio s/s", pairs, [100 * (1 - http / api) for http, api in pairs], "% lost", 5)


def row(
    name: str, pairs: list[tuple[float, float]], costs: list[float], unit: str, most: int
) -> None:
    http, api = np.median(pairs, axis=0)
    low, middle, high = np.percentile(costs, (25, 50, 75))
    spread = f"{low:.1f} to {high:.1f}; {len(pairs)} pairs" if len(pairs) > 1 else "one pair"
    print(
        f"| {name} | {http:.2f} | {api:.2f} | {middle:.1f} {unit} ({spread}) "
        f"| at most {most}: {verdict(middle <= most)} |",
        flush=True,
    )


def verdict(met: Any) -> str:
    return "met" if met else "MISSED"


def print_scaling(by_replicas: dict[int, Report]) -> None:
    print("| Token2Wav replicas | Streams that finished | Audio s/s | First audio, median |")
    print("|---|---|---|---|")
    for replicas, report in by_replicas.items():
        whole = sum(
            abs(request["audio_s"] - request["tokens"] / TOKENS_PER_AUDIO_S) < 1e-6
            for request in report["requests"]
        )
        print(
            f"| {replicas} | {whole} of {STREAMS}: {verdict(whole == STREAMS)} "
            f"| {report['audio_s_per_s']:.1f} | {report['first_audio_s']['median']:.2f} s |"
        )
    gain = by_replicas[4]["audio_s_per_s"] / by_replicas[1]["audio_s_per_s"]
    print(f"\nFour replicas give {gain:.2f}× one; at least 3.4: {verdict(gain >= 3.4)}\n")


def print_gateway_costs(reports: list[Report]) -> None:
    """Three loads, each heavy in one cost, give three equations."""
    amounts = [
        [
            report["num_requests"],
            sum(request["tokens"] for request in report["requests"]),
            sum(math.ceil(round(request["audio_s"], 6)) for request in report["requests"]),
        ]
        for report in reports
    ]
    stream_s, event_s, chunk_s = np.linalg.solve(amounts, [r["gateway_cpu_s"] for r in reports])
    print("\n| The gateway's CPU time for | ms |\n|---|---|")
    print(f"| a stream's start and end | {1000 * stream_s:.3f} |")
    print(f"| a text event | {1000 * event_s:.3f} |")
    print(f"| a chunk of one second of audio | {1000 * chunk_s:.3f} |")
    per_listener = stream_s / 10 + TOKENS_PER_AUDIO_S * event_s + chunk_s
    print(
        f"\nA listener of 10 s replies takes {1000 * per_listener:.2f} ms a second, "
        f"so one core serves {1 / per_listener:.0f} in real time."
    )


def real(rounds: int) -> None:
    with serve("vlm_voice") as server, Omni(deploy_config="vlm_voice") as omni:
        alone = "--concurrency 1 --num-prompts 4 --output-tokens 8 8"
        together = "--num-prompts 8 --output-tokens 12 24"
        print_overhead(*(alternate(server, omni, flags, rounds) for flags in (alone, together)))


def sleeping(_: int) -> None:
    with serve(SLEEPING) as server:
        one = server.bench(MANY_STREAMS)
    with (
        serve(SLEEPING, "--set", "stage_2_num_replicas=4") as server,
        Omni(deploy_config=SLEEPING, stage_2_num_replicas=4) as omni,
    ):
        four = server.bench(MANY_STREAMS)
        print_scaling({1: one, 4: four})
        # These stages keep steady time, so a few pairs are enough.
        together = [(four, through_the_api(omni, four))]
        alone = alternate(server, omni, "--concurrency 1 --num-prompts 4 --output-tokens 4 4", 2)
        print_overhead(alone, together)
        text = "--modalities text --concurrency 64"
        short = server.bench(f"{text} --num-prompts 1000 --output-tokens 1 1")
        long = server.bench(f"{text} --output-tokens 160 160")
        print_gateway_costs([short, long, four])


def main() -> None:
    parts = {part.__name__: part for part in (real, sleeping)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=4, help="pairs of runs on real weights")
    args = parser.parse_args()
    for name in args.parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
