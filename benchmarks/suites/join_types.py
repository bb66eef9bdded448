"""Radius joins and dedup against FAISS; by, where, filters and how against the plain join."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.datasets.public import VECTOR_METRICS
from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import SMALL_SAMPLE_SIZE, Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments

RADII = {"minilm": 0.357, "fashion": 790}  # about 10 matches per row
DEDUP_SAMPLE_SIZE = 10_000  # only one word in 50 has a near duplicate


def compare_variant(plain: Job, max_slowdown: float, **changes: Any) -> Comparison:
    """Compare the exact join of the changed workload with `plain`."""
    return Comparison(Job(replace(plain.workload, **changes)), plain, 1 / max_slowdown)


def generate_cases(options: Namespace) -> Iterator[Case]:
    directory = options.data.path
    fashion, halves = Job(Workload(directory, "fashion")), Job(Workload(directory, "fashion-a", "fashion-b"))
    tiny_groups = Job(Workload(directory, "tiny-groups", sample_size=SMALL_SAMPLE_SIZE), recall=0.95)
    words = Workload(directory, "wordvec", metric="cosine", k=None, radius=0.05, sample_size=DEDUP_SAMPLE_SIZE)
    radius_joins = [
        Workload(directory, name, metric=VECTOR_METRICS[name], k=None, radius=radius) for name, radius in RADII.items()
    ]
    dedups = [replace(words, dedup_groups=groups) for groups in ("greedy", "connected")]
    comparisons = [
        *(Comparison(Job(workload), "flat", 4, vnni_target=8) for workload in radius_joins),
        *(Comparison(Job(workload, recall=0.99), "ivf dedup", 3) for workload in dedups),
        compare_variant(fashion, 1.3, left="fashion-grouped", by="group"),
        compare_variant(fashion, 1.3, split="train"),
        compare_variant(fashion, 1.3, columns=("label", "split")),
        *(compare_variant(fashion, 1.3, how=how) for how in ("left", "semi", "anti")),
        compare_variant(fashion, 1.3, how="mutual", sample_size=SMALL_SAMPLE_SIZE),
        compare_variant(fashion, 2.3, unequal_column="label"),
        compare_variant(halves, 2.3, how="mutual", sample_size=SMALL_SAMPLE_SIZE),
        compare_variant(tiny_groups, 1.3, by="group"),
    ]
    return generate_vector_cases(comparisons, options)
