"""Vector joins with eps, against netjoin's exact join."""

from argparse import Namespace
from collections.abc import Iterator

from benchmarks.datasets.public import VECTOR_METRICS
from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments


def generate_cases(options: Namespace) -> Iterator[Case]:
    workloads = [Workload(options.data.path, name, metric=metric) for name, metric in VECTOR_METRICS.items()]
    workloads.append(Workload(options.data.path, "fashion-test", "fashion-train"))
    comparisons = [
        Comparison(Job(workload, eps=eps), Job(workload), 1) for workload in workloads for eps in (0.1, 0.5, 1)
    ]
    return generate_vector_cases(comparisons, options)
