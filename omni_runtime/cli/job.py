"""`--input`, which makes a batch job of a command."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from ..api.base import keywords_in
from ..jobs.contents import Contents
from ..jobs.fingerprints import Fingerprints
from ..jobs.folder import OutputFolder
from ..jobs.job import Job
from ..jobs.requests import Requests, Shared
from ..jobs.results import Results
from ..jobs.rows import Row
from ..jobs.settings import hearing_hash, settings_hash
from ..request.prompts import OUTPUT_TYPES, parse_modalities
from .flags import positive_int, start_engine


def add_job_flags(parser: argparse.ArgumentParser, inputs: str) -> None:
    add = parser.add_argument
    add("--input", type=_named_path, metavar="PATH", help=f"run a resumable job: {inputs}")
    add("--max-in-flight", type=positive_int, default=64, metavar="ROWS")
    add("--redo-changed", action="store_true", help="replace the results of rows that have changed")


def run_job(
    args: argparse.Namespace, read_rows: Callable[[], Iterator[Row]], shared: Shared
) -> int:
    keywords, contents = keywords_in(args) | dict(args.set), Contents()
    outputs = parse_modalities(keywords.get("output_modalities")) or list(OUTPUT_TYPES)
    pipeline_flags = [
        args.model and args.model.rstrip("/"),
        args.deploy_config,
        sorted(args.output_modalities or OUTPUT_TYPES),
    ]
    settings, hearing = settings_hash(keywords, contents), hearing_hash(keywords, contents)
    fingerprints = Fingerprints(shared, settings, contents, pipeline_flags, hearing)
    with OutputFolder(args.output_dir) as folder, closing(contents):
        job = Job(Requests(args.input, read_rows, shared), fingerprints, Results(folder), outputs)
        failures = job.run(partial(start_engine, args), args.max_in_flight, args.redo_changed)
    return 1 if failures else 0


def _named_path(text: str) -> Path:
    if not text:  # It would mean the whole working directory.
        raise argparse.ArgumentTypeError("expected a path, not an empty string")
    return Path(text)
