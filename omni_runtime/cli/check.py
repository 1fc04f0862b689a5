"""Validate a deploy file and print where its stages would run."""

import argparse

from ..deploy.loader import load_deploy_config
from ..deploy.placement import plan_workers
from ..deploy.schema import HEARING, shown_id
from ..errors import ConfigError
from ..hosts.inline import InlineHost
from .flags import add_config_flags

_HEADER = ("stage", "name", "replica", "process", "device", "memory", "output", "class", "model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a YAML file, or the name of a bundled one")
    parser.add_argument("--num-gpus", type=int, help="plan for this many (default: those here)")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> int:
    keywords = {"model": args.model, "revision": args.revision} | dict(args.set)
    config = load_deploy_config(args.file, keywords)
    num_gpus = InlineHost().count_gpus() if args.num_gpus is None else args.num_gpus
    if num_gpus < 0:
        raise ConfigError("--num-gpus cannot be negative")
    rows = [
        (
            shown_id(stage.stage_id),
            stage.name,
            plan.replica,
            process,
            plan.device_of(stage),
            f"{share:.0%}" if (share := plan.memory_shares.get(stage.stage_id)) else "-",
            stage.final_output_type or "-",
            stage.class_path,
            f"{stage.model}@{stage.revision}" if stage.revision else stage.model or "-",
        )
        for process, plan in enumerate(plan_workers(config, config.stages, num_gpus))
        for stage in plan.stages
    ]
    rows.sort(key=lambda row: (row[0] == HEARING, row))
    table = [_HEADER, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"{config.path} is valid. Placement on {num_gpus} GPU(s):")
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if config.hearing and not config.names_hearing:
        print("The hearing stage is started only for a model that cannot hear by itself.")
    return 0
