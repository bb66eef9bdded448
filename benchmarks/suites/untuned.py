"""Sizes, distributions, dtypes and interfaces that netjoin was not tuned on, against FAISS flat."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.datasets.catalog import EDGE_CASES
from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments


def generate_cases(options: Namespace) -> Iterator[Case]:
    directory = options.data.path
    sift = Workload(directory, "sift-100k")
    workloads = [
        replace(sift, k=1),
        replace(sift, k=100),
        Workload(directory, "sift-100", "sift-rest"),
        Workload(directory, "sift-rest", "sift-100"),
        *(Workload(directory, name) for name in EDGE_CASES),
        Workload(directory, "other-distribution", "sift-100k"),
    ]
    jobs = [*map(Job, workloads), *(Job(sift, interface=interface) for interface in ("numpy", "pandas", "command"))]
    comparisons = [Comparison(replace(job, recall=recall), "flat", 1) for job in jobs for recall in (None, 0.95)]
    return generate_vector_cases(comparisons, options)
