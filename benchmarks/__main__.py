"""`python -m benchmarks SUITE [options]`."""

import sys

from benchmarks import suites
from benchmarks.harness.cli import parse_arguments
from benchmarks.harness.runner import run_cases

suite, options = parse_arguments(suites)
sys.exit(0 if run_cases(suite.generate_cases(options), options) else 1)
