"""Measure latency, throughput and memory on a fixed set of requests."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ConfigError
from ...request.sampling_params import SamplingParams
from ..flags import API_KEY_VARIABLE, add_engine_flags, positive_int, start_engine
from .measure import Stream, StreamRecord, measure, record_stream
from .plot import sweep_svg
from .remote import RemoteServer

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
    add = parser.add_argument
    add("--num-prompts", type=positive_int, help="default: 16, or the concurrency if that is more")
    add(
        "--output-tokens",
        type=positive_int,
        nargs=2,
        default=(32, 128),
        metavar=("SHORTEST", "LONGEST"),
        help="reply lengths are spread evenly over this range (default: 32 128)",
    )
    add(
        "--concurrency",
        type=positive_int,
        nargs="+",
        metavar="N",
        help="requests in flight; several values make a sweep (default: all at once)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    add("--plot", type=Path, metavar="FILE", help="draw latency against throughput, as SVG")
    add("--url", help="measure this running server, such as http://127.0.0.1:8000")
    add("--api-key", help=f"that server's key (default: ${API_KEY_VARIABLE})")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    levels, reports = args.concurrency or [None], []
    with _streams(args) as stream:
        stream("Say hello.", 8)  # Warm-up.
        for level in levels:
            reports.append(_run_level(stream, level, args))
            if len(levels) == 1:
                _print(reports[0])
            else:
                _print_row(reports[-1], with_heading=len(reports) == 1)
    if args.json:
        whole = reports[0] if len(levels) == 1 else {"sweep": reports}
        args.json.write_text(json.dumps(whole, indent=2), encoding="utf-8")
    if args.plot:
        args.plot.write_text(sweep_svg(reports), encoding="utf-8")
    return 0


def _check(args: argparse.Namespace) -> None:
    """What would otherwise be ignored, or fail only once the measuring is done."""
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise ConfigError(f"cannot write {path}: {cause}")
    if args.plot and args.plot.suffix.lower() != ".svg":
        raise ConfigError(f"--plot writes SVG, so the name must end in .svg, not '{args.plot}'")
    if not args.url:
        if args.api_key or args.url is not None:
            raise ConfigError("--url needs the address of a server, and --api-key needs --url")
        return
    engine_flags = argparse.ArgumentParser()
    add_engine_flags(engine_flags)
    for key, default in vars(engine_flags.parse_args([])).items():
        if key not in ("model", "output_modalities") and getattr(args, key) != default:
            flag = f"--{key.replace('_', '-')}"
            raise ConfigError(f"{flag} has no effect with --url; give it to the server")


@contextmanager
def _streams(args: argparse.Namespace) -> Iterator[Stream]:
    def through_the_api(prompt: str, tokens: int) -> StreamRecord:
        sampling = SamplingParams(
            temperature=0, repetition_penalty=1, min_tokens=tokens, max_tokens=tokens
        )
        return record_stream(omni.stream(prompt, sampling))

    if args.url:
        key = args.api_key or os.environ.get(API_KEY_VARIABLE)
        yield RemoteServer(args.url, key, args.model, args.output_modalities).stream
    else:
        with start_engine(args) as omni:
            yield through_the_api


def _run_level(stream: Stream, level: int | None, args: argparse.Namespace) -> dict[str, Any]:
    count = args.num_prompts or max(len(_QUESTIONS), level or 0)
    shortest, longest = args.output_tokens
    lengths = np.linspace(shortest, longest, count).round().astype(int).tolist()
    requests = [(_QUESTIONS[i % len(_QUESTIONS)], length) for i, length in enumerate(lengths)]
    concurrency = min(level or count, count)
    records, wall_s, memory = measure(stream, requests, concurrency, with_memory=not args.url)
    pairs = zip(requests, records, strict=True)
    each = [{"prompt": prompt, **asdict(record)} for (prompt, _), record in pairs]
    about = {"concurrency": concurrency, "peak_memory_bytes": memory, "requests": each}
    return summarise(records, wall_s) | about


def summarise(records: list[StreamRecord], wall_s: float) -> dict[str, Any]:
    gaps = [gap for record in records for gap in record.gaps_s]
    playback = {"count": len(gaps), "total_s": sum(gaps), "max_s": max(gaps, default=0.0)}
    return {
        "num_requests": len(records),
        "wall_s": wall_s,
        "first_text_s": _spread([record.first_text_s for record in records]),
        "first_audio_s": _spread([record.first_audio_s for record in records]),
        "real_time_factor": _spread([r.total_s / r.audio_s for r in records if r.audio_s]),
        "playback_gaps": playback,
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

    gaps, memory = report["playback_gaps"], report["peak_memory_bytes"]
    lines = {
        "Requests": f"{report['num_requests']}, {report['concurrency']} at a time",
        "Total time": f"{report['wall_s']:.1f} s",
        "Time to first text": spread("first_text_s", " s"),
        "Time to first audio": spread("first_audio_s", " s"),
        "Real-time factor": spread("real_time_factor", ""),
        "Gaps in playback": f"{gaps['count']}, {gaps['total_s']:.2f} s in all",
        "Tokens/s": f"{report['tokens_per_s']:.1f}",
        "Audio seconds/s": f"{report['audio_s_per_s']:.2f}",
        "Peak memory": f"{memory / 1e9:.2f} GB" if memory else "-",
    }
    for name, value in lines.items():
        print(f"{name:<21}{value}")


def _print_row(report: dict[str, Any], with_heading: bool) -> None:
    def spread(key: str) -> str:
        return f"{report[key]['median']:.2f} / {report[key]['max']:.2f}" if report[key] else "-"

    cells = {
        "In flight": report["concurrency"],
        "Tokens/s": f"{report['tokens_per_s']:.1f}",
        "Audio s/s": f"{report['audio_s_per_s']:.2f}",
        "First text (s)": spread("first_text_s"),
        "First audio (s)": spread("first_audio_s"),
        "Real-time factor": spread("real_time_factor"),
        "Gaps": report["playback_gaps"]["count"],
    }
    if with_heading:
        print("Pairs are median / worst.", "  ".join(cells), sep="\n")
    print("  ".join(f"{value:>{len(name)}}" for name, value in cells.items()), flush=True)
