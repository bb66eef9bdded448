"""Time and peak memory of skewed joins under a memory limit. Needs 30 GB of disk."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.case import Case
from benchmarks.harness.workload import Job, Workload
from benchmarks.suites._vector_cases import SMALL_SAMPLE_SIZE, Comparison, add_vector_arguments, generate_vector_cases

add_arguments = add_vector_arguments


def generate_cases(options: Namespace) -> Iterator[Case]:
    skewed = Workload(options.data.path, "skewed-1m", sample_size=SMALL_SAMPLE_SIZE)
    in_memory = Job(skewed, recall=0.95, interface="command")
    on_disk = replace(in_memory, memory_limit_mb=1000)
    all_pairs = replace(skewed, left="blob-a", right="blob-b", k=None, radius=100)
    comparisons = [
        Comparison(replace(on_disk, memory_limit_mb=5500), in_memory, 1 / 1.5),
        Comparison(on_disk, in_memory, 1 / 1.5),
        Comparison(replace(on_disk, workload=replace(skewed, left="skewed-10m")), on_disk, 1 / 2),
        Comparison(replace(on_disk, workload=replace(skewed, left="skewed-6m", k=5), recall=0.9), baseline=None),
        # The output is quadratic in the row count, so the warm-up is smaller.
        Comparison(Job(all_pairs, interface="command", memory_limit_mb=512, warm_up_rows=2000), baseline=None),
    ]
    return generate_vector_cases(comparisons, options)
