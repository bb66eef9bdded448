"""The command's start-up time, and the compilation time of a first run."""

from argparse import Namespace
from collections.abc import Iterator

from benchmarks.harness.case import Case
from benchmarks.harness.timing import Measurement
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments

COMPILATION_LIMIT = Measurement("limit", seconds=20.0)


def generate_cases(options: Namespace) -> Iterator[Case]:
    # A small job may compile fewer kernels than a larger one.
    small, larger = Workload(options.data.path, "sift-1k"), Workload(options.data.path, "sift-30k")
    comparisons = [
        Comparison(Job(small, interface="command", repeats=5), "imports", 0.5),
        *(
            Comparison(Job(workload, recall, interface="first run"), COMPILATION_LIMIT, 1)
            for workload, recall in ((small, None), (larger, None), (larger, 0.95))
        ),
    ]
    return generate_vector_cases(comparisons, options)
