"""Exact and approximate k-NN joins of the public vector sets, against FAISS, ScaNN and PyNNDescent."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.datasets.public import VECTOR_METRICS
from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments


def generate_cases(options: Namespace) -> Iterator[Case]:
    self_joins = [Workload(options.data.path, name, metric=metric) for name, metric in VECTOR_METRICS.items()]
    two_sided = [replace(full, left=f"{full.left}-a", right=f"{full.left}-b") for full in self_joins]
    two_sided.append(Workload(options.data.path, "fashion-test", "fashion-train"))
    vnni = {"sift": 3, "wordvec": 3}
    comparisons = [
        *(Comparison(Job(workload, 0.95), "tuned peers", 2, vnni.get(workload.left)) for workload in self_joins),
        *(Comparison(Job(workload, 0.95), "tuned peers", 2) for workload in two_sided),
        *(Comparison(Job(workload, 0.99), "tuned peers", 2) for workload in self_joins),
        *(Comparison(Job(workload), "flat", 5, vnni_target=10) for workload in self_joins),
        *(Comparison(Job(workload), "flat", 2.5, vnni_target=5) for workload in two_sided),
    ]
    return generate_vector_cases(comparisons, options)
