"""Measure latency, throughput and memory on a fixed set of requests."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..api.omni import Omni
from ..sampling_params import SamplingParams
from .flags import add_engine_flags, positive_int, start_engine
from .measure import PeakMemory, StreamRecord, record_stream

_QUESTIONS = (
    "Tell me a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Describe a walk through a forest in autumn.",
    "How do bees make honey?",
    "What should I see on a first visit to Rome, and why?",
    "Describe how bread is baked.",
    "Why is sleep important?",
    "Tell me about the life of elephants in the wild.",
    "Explain how a bicycle works.",
    "What makes a good friend?",
    "Describe the water cycle to a child.",
    "Write a short letter that thanks a teacher for a wonderful year.",
    "How did people find their way at sea long ago?",
    "Describe a busy market in the morning.",
    "Why do we have seasons?",
    "Tell me about the history of the piano.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-prompts", type=positive_int, default=16)
    parser.add_argument(
        "--output-tokens",
        type=positive_int,
        nargs=2,
        default=(32, 128),
        metavar=("SHORTEST", "LONGEST"),
        help="reply lengths are spread evenly over this range (default: 32 128)",
    )
    parser.add_argument(
        "--concurrency", type=positive_int, help="requests in flight (default: all at once)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    shortest, longest = args.output_tokens
    lengths = np.linspace(shortest, longest, args.num_prompts).round().astype(int).tolist()
    requests = [(_QUESTIONS[i % len(_QUESTIONS)], length) for i, length in enumerate(lengths)]
    concurrency = min(args.concurrency or len(requests), len(requests))
    # The engine closes first, which ends the pool's streams if the run is interrupted.
    with ThreadPoolExecutor(concurrency) as pool, start_engine(args) as omni:
        _measure(omni, "Say hello.", 8)  # Warm-up.
        with PeakMemory() as memory:
            began = time.perf_counter()
            records = list(pool.map(lambda request: _measure(omni, *request), requests))
            wall_s = time.perf_counter() - began
    report = summarise(records, wall_s) | {
        "concurrency": concurrency,
        "peak_memory_bytes": memory.bytes,
    }
    _print(report)
    if args.json:
        report["requests"] = [
            {"prompt": prompt, **asdict(record)}
            for (prompt, _), record in zip(requests, records, strict=True)
        ]
        args.json.write_text(json.dumps(report, indent=2), encoding="utf-8")
    return 0


def _measure(omni: Omni, prompt: str, tokens: int) -> StreamRecord:
    sampling = SamplingParams(temperature=0, min_tokens=tokens, max_tokens=tokens)
    return record_stream(omni.stream(prompt, sampling))


def summarise(records: list[StreamRecord], wall_s: float) -> dict[str, Any]:
    gaps = [gap for record in records for gap in record.gaps_s]
    return {
        "num_requests": len(records),
        "wall_s": wall_s,
        "first_text_s": _spread([record.first_text_s for record in records]),
        "first_audio_s": _spread([record.first_audio_s for record in records]),
        "real_time_factor": _spread([r.total_s / r.audio_s for r in records if r.audio_s]),
        "playback_gaps": {
            "count": len(gaps),
            "total_s": sum(gaps),
            "max_s": max(gaps, default=0.0),
        },
        "tokens_per_s": sum(record.tokens for record in records) / wall_s,
        "audio_s_per_s": sum(record.audio_s for record in records) / wall_s,
    }


def _spread(values: list[Any]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    return {"median": float(np.median(known)), "max": max(known)} if known else None


def _print(report: dict[str, Any]) -> None:
    def spread(key: str, unit: str) -> str:
        if report[key] is None:
            return "-"
        return f"median {report[key]['median']:.2f}{unit}, worst {report[key]['max']:.2f}{unit}"

    gaps = report["playback_gaps"]
    lines = {
        "Requests": f"{report['num_requests']}, {report['concurrency']} at a time",
        "Total time": f"{report['wall_s']:.1f} s",
        "Time to first text": spread("first_text_s", " s"),
        "Time to first audio": spread("first_audio_s", " s"),
        "Real-time factor": spread("real_time_factor", ""),
        "Gaps in playback": f"{gaps['count']}, {gaps['total_s']:.2f} s in all",
        "Tokens/s": f"{report['tokens_per_s']:.1f}",
        "Audio seconds/s": f"{report['audio_s_per_s']:.2f}",
        "Peak memory": f"{report['peak_memory_bytes'] / 1e9:.2f} GB",
    }
    for name, value in lines.items():
        print(f"{name:<21}{value}")
