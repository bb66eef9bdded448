"""The command line: suite discovery, and the options that all suites share."""

import argparse
import ast
import os
import re
from importlib import import_module
from math import inf
from pathlib import Path
from types import ModuleType

from benchmarks.datasets.catalog import DataDirectory

PROGRAM = "python -m benchmarks"
DEFAULT_DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def read_suite_summaries(package: ModuleType) -> dict[str, str]:
    """Parse the docstrings without importing the suites, so that listing them needs no peer library."""
    return {
        path.stem.replace("_", "-"): ast.get_docstring(ast.parse(path.read_bytes())).splitlines()[0]
        for path in sorted(Path(package.__file__).parent.glob("[!_]*.py"))
    }


def parse_scale(text: str) -> float:
    if not 0 < (scale := float(text)) < inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return scale


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the cases whose names match")
    add("--list", action="store_true", help="print the case names instead of running them")
    add("--scale", type=parse_scale, default=1.0, help="multiply the row counts, for example by 0.01 for a smoke test")
    add(
        "--data-directory",
        type=Path,
        default=os.environ.get("NETJOIN_DATA", DEFAULT_DATA_DIRECTORY),
        metavar="PATH",
        help="holds data sets, caches and results (default: $NETJOIN_DATA, else benchmarks/data)",
    )
    add("--output-directory", type=Path, metavar="PATH", help="default: results, in the data directory")
    add("--resume", action="store_true", help="reuse the saved rows of cases that passed in an earlier run")
    add("--time-budget", type=float, default=inf, metavar="SECONDS", help="start no case after this time")


def parse_arguments(package: ModuleType) -> tuple[ModuleType, argparse.Namespace]:
    """Return the chosen suite of `package` and its options, to which `suite` and `data` are added."""
    parser = argparse.ArgumentParser(PROGRAM, epilog=f"`{PROGRAM} SUITE --help` lists a suite's options.")
    subparsers = parser.add_subparsers(title="suites", dest="suite", metavar="SUITE", required=True)
    for name, summary in read_suite_summaries(package).items():
        subparsers.add_parser(name, help=summary, add_help=False)
    options, suite_arguments = parser.parse_known_args()

    suite = import_module(f"{package.__name__}.{options.suite.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"{PROGRAM} {options.suite}", description=suite.__doc__)
    add_common_arguments(parser)
    if hasattr(suite, "add_arguments"):
        suite.add_arguments(parser.add_argument_group("options of this suite"))
    parser.parse_args(suite_arguments, options)
    options.data = DataDirectory(options.data_directory.resolve(), options.scale)
    options.output_directory = options.output_directory or options.data.path / "results"
    return suite, options
