"""`squnitary train`: run a YAML experiment."""

import argparse
import io
import sys
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    """Add the command to `commands`, the result of argparse's `add_subparsers`."""
    parser = commands.add_parser(
        "train",
        help="run an experiment described in YAML",
        description="Run an experiment. Run the same command again to resume an interrupted one.",
        epilog="example: squnitary train configs/digits.yaml model.width=8 output=runs/narrow",
    )
    parser.add_argument("config", help="the YAML file")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="replaces the file's value"
    )
    parser.add_argument(
        "--restart", action="store_true", help="replace the run that the output folder holds"
    )
    parser.set_defaults(run=_train)


def _train(options: argparse.Namespace) -> None:
    from squnitary import experiments

    config = experiments.load(options.config, options.overrides)
    from squnitary.experiments import runner  # it imports JAX, so a mistake is reported first

    # Running resolved.yaml is how a run is repeated, so that one file may be rewritten.
    runner.require_not_written("The configuration", Path(options.config), config, runner.RESULTS)
    experiments.use_compilation_cache()
    metrics = experiments.run(config, restart=options.restart)
    print(
        f"{metrics['parameters']:,} parameters, {metrics['epochs']} epochs in "
        f"{metrics['wall_seconds']:.0f} s, best at epoch {metrics['best_epoch']}"
    )
    for part in ("train", "validation", "test"):
        if metrics[part]:
            print(f"{part:<11}{_describe(metrics[part])}")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a path's letters
    print(f"The model, metrics and learning curve are in {config.output}")


def _describe(figures: dict[str, Any]) -> str:
    if figures["impossible_rows"]:
        return f"{figures['impossible_rows']} of {figures['rows']} rows have probability zero"
    return f"{figures['bits_per_dimension']:.4f} bits per dimension, {figures['nats']:.3f} nats"
