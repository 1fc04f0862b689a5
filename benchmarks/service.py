"""What the HTTP service costs and how it scales, measured with `omni-runtime bench --url`.

  overhead  HTTP against the Python API, on the default pipeline's real weights
  sleeping  the same on stages that only sleep as a GPU would compute (sleeping.yaml)
  scale     256 streams on those stages, with one replica of the slowest and with four
  gateway   the gateway's CPU time for a request, a text event and a second of audio

Run it with nothing else running. On two cores all four parts take about six minutes.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from omni_runtime import Omni, SamplingParams

COMMAND = (sys.executable, "-m", "omni_runtime")
SLEEPING = str(Path(__file__).with_name("sleeping.yaml"))
STREAMS = 256
TOKENS_PER_AUDIO_S = 25 / 8  # The sleeping talker's rate of speech.
Report = dict[str, Any]


@dataclass
class Server:
    url: str
    process: psutil.Process

    def bench(self, flags: str) -> Report:
        """The command's report, and the CPU time that the gateway took meanwhile."""
        with tempfile.TemporaryDirectory() as folder:
            path, before = Path(folder) / "report.json", self._cpu_s()
            command = [*COMMAND, "bench", "--url", self.url, *flags.split(), "--json", str(path)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return json.loads(path.read_text("utf-8")) | {"gateway_cpu_s": self._cpu_s() - before}

    def _cpu_s(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system


@contextmanager
def serve(deploy_config: str, *flags: str) -> Iterator[Server]:
    command = [*COMMAND, "serve", "--port", "0", "--deploy-config", deploy_config, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout or ():
                if ready := re.match(r"Serving .* at (\S+)", line):
                    yield Server(ready[1], psutil.Process(process.pid))
                    return
            raise SystemExit("the server did not start")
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
    like = server.bench(flags)  # Not counted: it fills each side's caches alike.
    through_the_api(omni, like)
    pairs = []
    for index in range(rounds):
        first = through_the_api(omni, like) if index % 2 else None
        pairs.append((server.bench(flags), first or through_the_api(omni, like)))
    return pairs


def compare(deploy_config: str, rounds: int, alone: str, together: str) -> None:
    with serve(deploy_config) as server, Omni(deploy_config=deploy_config) as omni:
        runs = alternate(server, omni, f"--concurrency 1 {alone}", rounds)
        pairs = [
            (1000 * ours["first_audio_s"], 1000 * theirs["first_audio_s"])
            for http, api in runs
            for ours, theirs in zip(http["requests"], api["requests"], strict=True)
        ]
        print("| Figure | HTTP | Python API | Median of the pairs (quartiles) | Target |")
        print("|---|---|---|---|---|")
        row("First audio, ms", pairs, [http - api for http, api in pairs], "ms added", 20)
        runs = alternate(server, omni, together, rounds)
        pairs = [(http["audio_s_per_s"], api["audio_s_per_s"]) for http, api in runs]
        row("Audio s/s", pairs, [100 * (1 - http / api) for http, api in pairs], "% lost", 5)


def row(
    name: str, pairs: list[tuple[float, float]], costs: list[float], unit: str, most: int
) -> None:
    http, api = np.median(pairs, axis=0)
    low, middle, high = np.percentile(costs, (25, 50, 75))
    print(
        f"| {name} | {http:.2f} | {api:.2f} | {middle:.1f} {unit} ({low:.1f} to {high:.1f}; "
        f"{len(pairs)} pairs) | at most {most}: {verdict(middle <= most)} |",
        flush=True,
    )


def verdict(met: Any) -> str:
    return "met" if met else "MISSED"


def overhead(rounds: int) -> None:
    alone = "--num-prompts 6 --output-tokens 12 12"
    compare("vlm_voice", rounds, alone, "--num-prompts 8 --output-tokens 16 32")


def sleeping(rounds: int) -> None:
    alone = "--num-prompts 4 --output-tokens 8 8"
    compare(SLEEPING, max(1, rounds // 2), alone, "--num-prompts 16 --output-tokens 12 24")


def scale(_: int) -> None:
    print("| Token2Wav replicas | Streams that finished | Audio s/s | First audio, median |")
    print("|---|---|---|---|")
    rates = []
    for replicas in (1, 4):
        with serve(SLEEPING, "--set", f"stage_2_num_replicas={replicas}") as server:
            report = server.bench(f"--concurrency {STREAMS} --output-tokens 24 40")
        whole = sum(
            abs(request["audio_s"] - request["tokens"] / TOKENS_PER_AUDIO_S) < 1e-6
            for request in report["requests"]
        )
        rates.append(report["audio_s_per_s"])
        print(
            f"| {replicas} | {whole} of {STREAMS}: {verdict(whole == STREAMS)} | {rates[-1]:.1f} "
            f"| {report['first_audio_s']['median']:.2f} s |",
            flush=True,
        )
    gain = rates[1] / rates[0]
    print(f"\nFour replicas give {gain:.2f}× one; at least 3.4: {verdict(gain >= 3.4)}")


def gateway(_: int) -> None:
    """Three loads, each heavy in one cost, give three equations."""
    loads = (
        "--modalities text --num-prompts 2000 --concurrency 64 --output-tokens 1 1",
        "--modalities text --concurrency 64 --output-tokens 256 256",
        "--concurrency 64 --output-tokens 56 56",
    )
    with serve(SLEEPING, "--set", "stage_2_num_replicas=4") as server:
        reports = [server.bench(flags) for flags in loads]
    amounts = [
        [report["num_requests"]]
        + [sum(request[key] for request in report["requests"]) for key in ("tokens", "audio_s")]
        for report in reports
    ]
    request_s, event_s, audio_s = np.linalg.solve(amounts, [r["gateway_cpu_s"] for r in reports])
    print("| The gateway's CPU time for | ms |\n|---|---|")
    print(f"| a request | {1000 * request_s:.3f} |\n| a text event | {1000 * event_s:.3f} |")
    print(f"| a second of audio, in one chunk | {1000 * audio_s:.3f} |")
    per_listener = request_s / 10 + TOKENS_PER_AUDIO_S * event_s + audio_s
    print(f"\nOne core serves {1 / per_listener:.0f} listeners of 10 s replies in real time.")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, sleeping, scale, gateway)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=6, help="pairs of runs in a comparison")
    args = parser.parse_args()
    for name in args.parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
