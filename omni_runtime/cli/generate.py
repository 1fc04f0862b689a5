"""Answer prompts, and write a .txt and a .wav for each."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..errors import InputError
from ..jobs.job import Job
from ..jobs.requests import Shared
from ..jobs.results import Results
from ..jobs.rows import file_rows, folder_rows
from ..media.sources import local_path
from ..prompts import HEAR_VIDEOS, MEDIA_KINDS, OUTPUT_TYPES
from ..sampling_params import SamplingParams
from .flags import add_engine_flags, positive_int, start_engine

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="one request each")
    parser.add_argument(
        "--input",
        type=_named_path,
        metavar="PATH",
        help="run a job that can be resumed: a text file with a prompt on each line, a JSON Lines "
        "file of requests, or a folder of media with one PROMPT to ask about each",
    )
    parser.add_argument("--max-in-flight", type=positive_int, default=64, metavar="ROWS")
    parser.add_argument(
        "--redo-changed", action="store_true", help="replace the results of rows that have changed"
    )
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
    parser.add_argument("--use-audio-in-video", action="store_true", help="hear the sound tracks")
    parser.add_argument("--voice", help="who speaks (default: the deploy file's voice)")
    parser.add_argument("--output-dir", "-o", type=Path, default=Path("output"))
    for name, value_type in _SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=value_type)
    add_engine_flags(parser)
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    values = vars(args)
    shared = Shared(
        args.media,
        args.voice,
        {HEAR_VIDEOS: True} if args.use_audio_in_video else {},
        {key: values[key] for key in _SAMPLING_FLAGS if values[key] is not None},
        [
            args.model and args.model.rstrip("/"),
            args.deploy_config,
            sorted(args.output_modalities or OUTPUT_TYPES),
        ],
    )
    sampling = SamplingParams(**shared.sampling)
    if args.input is not None:
        return _run_job(args, shared)
    if not args.prompts:
        args.usage_error("give a PROMPT or --input")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    prompts = [_prompt(text, shared) for text in args.prompts]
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


def _run_job(args: argparse.Namespace, shared: Shared) -> int:
    if len(args.prompts) != args.input.is_dir() and args.input.exists():
        args.usage_error("a folder as --input takes one PROMPT, and a file takes none")
    if args.input.is_dir():
        read_rows = partial(folder_rows, args.input, args.prompts[0], args.output_dir)
    else:
        read_rows = partial(file_rows, args.input)
    for part in shared.media:
        if (path := local_path(part[part["type"]])) and not path.is_file():
            raise InputError(f"--{part['type']}: there is no file '{path}'")
    with Results(args.output_dir) as results:
        job = Job(args.input, read_rows, shared, results)
        return (
            1 if job.run(partial(start_engine, args), args.max_in_flight, args.redo_changed) else 0
        )


def _media_part(kind: str, source: str) -> dict[str, str]:
    return {"type": kind, kind: source}


def _named_path(text: str) -> Path:
    if not text:  # It would mean the whole working directory.
        raise argparse.ArgumentTypeError("expected a path, not an empty string")
    return Path(text)


def _prompt(text: str, shared: Shared) -> dict[str, Any]:
    content = [*shared.media, {"type": "text", "text": text}] if text else shared.media or ""
    return {
        "messages": [{"role": "user", "content": content}],
        "voice": shared.voice,
        "mm_processor_kwargs": shared.processor_kwargs,
    }
