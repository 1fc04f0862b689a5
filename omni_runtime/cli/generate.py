"""Answer prompts, and write a .txt and a .wav for each."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..prompts import MEDIA_KINDS
from ..sampling_params import SamplingParams
from .flags import add_engine_flags, start_engine

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="one request each")
    for kind in MEDIA_KINDS:
        parser.add_argument(
            f"--{kind}",
            f"-{kind[0]}",
            dest="media",
            type=partial(_media_part, kind),
            action="append",
            default=[],
            metavar="FILE",
            help=f"{kind} file or URL to go with every prompt; may be repeated",
        )
    parser.add_argument("--voice", help="who speaks (default: the deploy file's voice)")
    parser.add_argument("--output-dir", "-o", type=Path, default=Path("output"))
    for name, value_type in _SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=value_type)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    values = vars(args)
    sampling = SamplingParams(**{k: values[k] for k in _SAMPLING_FLAGS if values[k] is not None})
    args.output_dir.mkdir(parents=True, exist_ok=True)
    prompts = [_prompt(text, args) for text in args.prompts]
    failures = 0
    with start_engine(args) as omni:
        for item in omni.generate(prompts, sampling, py_generator=True, on_error="return"):
            if item.error:
                failures += 1
                tqdm.write(f"omni-runtime: error: {item.error}", file=sys.stderr)
            elif item.audio is None:
                path = item.save(args.output_dir / f"{item.request_id}.txt")
                tqdm.write(f"{item.text.strip()}\n  -> {path}")
            else:
                path = item.save(args.output_dir / f"{item.request_id}.wav")
                tqdm.write(f"  -> {path} ({item.metrics['audio_duration_s']:.1f} s)")
    return 1 if failures else 0


def _media_part(kind: str, source: str) -> dict[str, str]:
    return {"type": kind, kind: source}


def _prompt(text: str, args: argparse.Namespace) -> dict[str, Any]:
    content = [*args.media, {"type": "text", "text": text}] if text else args.media or ""
    return {"messages": [{"role": "user", "content": content}], "voice": args.voice}
