"""Nets, well-separated pairs and quadtrees in exact joins, and the hashing methods at recall 0.9.

Each cell shows seconds and, in parentheses, distance computations per query.
"""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from benchmarks.datasets.catalog import DataDirectory
from benchmarks.harness.case import Case, Row
from benchmarks.suites._method_cost import measure_join_cost

ROW_COUNT = 50_000
EXACT_METHODS = "scan", "twonets", "twonets(seeds=dolphinn)", "wspd", "quadtree", "quadtree(coarse=ring)"
APPROXIMATE_METHODS = "scan", "lsh", "dolphinn", "dolphinn(refine=True)", "twonets"


def generate_cases(options: Namespace) -> Iterator[Case]:
    for method in EXACT_METHODS:
        yield Case(f"exact, {method}", measure_exact, method, options.data.scale_rows(ROW_COUNT))
    for method in APPROXIMATE_METHODS:
        yield Case(f"recall=0.9, {method}", measure_approximate, method, options.data)


def measure_exact(method: str, row_count: int) -> Iterator[Row]:
    rng, spread_count = np.random.default_rng(0), row_count // 5
    inputs = {f"uniform, {dimensions} dimensions": rng.random((2, row_count, dimensions)) for dimensions in (2, 4)}
    inputs["spread 1e30"] = rng.normal(size=(2, spread_count, 2)) * 10 ** rng.uniform(-15, 15, (2, spread_count, 1))
    yield Row({name: str(measure_join_cost(*sides, method=method, k=1)) for name, sides in inputs.items()})


def measure_approximate(method: str, data: DataDirectory) -> Iterator[Row]:
    sides = np.array_split(data.read_vectors("sift")[: 2 * data.scale_rows(ROW_COUNT)], 2)
    yield Row({"sift": str(measure_join_cost(*sides, method=method, k=10, recall=0.9))})
