"""A vector join on two local worker processes, against the same join on threads."""

from argparse import Namespace
from collections.abc import Iterator

from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments


def generate_cases(options: Namespace) -> Iterator[Case]:
    sift = Workload(options.data.path, "sift")
    comparisons = [
        Comparison(Job(sift, recall, interface=interface), Job(sift, recall), 1 / 1.3)
        for recall, interface in ((0.95, "client"), (0.95, "cluster"), (None, "cluster"))
    ]
    return generate_vector_cases(comparisons, options)
