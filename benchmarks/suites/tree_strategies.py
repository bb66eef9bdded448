"""The distance computations per query that each traversal of a random projection tree needs to reach a recall.

Queries traverse the tree one at a time, with k=10.
"""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.datasets.catalog import DataDirectory
from benchmarks.datasets.samples import load_sample
from benchmarks.harness.case import Case, Row
from netjoin.methods import RPTree
from netjoin_workers.methods.trees.search import search_knn

K, ROW_COUNT, QUERY_COUNT = 10, 50_000, 200
RECALLS = 0.9, 0.99
GRID_SIZE = 14


def generate_cases(options: Namespace) -> Iterator[Case]:
    for name in ("plane 3 in 64", "plane 8 in 64", "sift"):
        yield Case(name, compare_strategies, name, options.data)


def compare_strategies(name: str, data: DataDirectory) -> Iterator[Row]:
    sample = load_sample(data, name, data.scale_rows(ROW_COUNT) + QUERY_COUNT).astype(np.float32)
    queries, points = np.split(np.random.default_rng(1).permutation(sample), [QUERY_COUNT])
    tree, distances = RPTree().build_tree(points), cdist(queries, points)
    kth_distances = np.partition(distances, K - 1)[:, K - 1 : K]

    def search_tree(strategy: str, radius_fraction: float = 1, min_node_rows: int = 0) -> tuple[float, float]:
        """Return the recall and the distance computations per query."""
        rows, distance_count = search_knn(tree, queries, K, strategy, radius_fraction, min_node_rows, packet_size=1)
        return np.mean(np.take_along_axis(distances, rows, axis=1) <= kth_distances), distance_count / QUERY_COUNT

    node_sizes = [{"min_node_rows": int(size)} for size in np.geomspace(K, len(points), GRID_SIZE)]
    fractions = [{"radius_fraction": fraction} for fraction in np.geomspace(0.002, 1, GRID_SIZE)]
    for strategy, grid in (("defeatist", node_sizes), ("descending", fractions), ("priority", fractions)):
        curve = []
        for parameters in grid:
            curve.append(search_tree(strategy, **parameters))
            if curve[-1][0] >= RECALLS[-1]:
                break
        recalls, counts = zip(*curve, strict=True)
        interpolated = np.exp(np.interp(RECALLS, recalls, np.log(counts), left=np.nan, right=np.nan))
        cells = {f"recall {recall}": f"{count:,.0f}" for recall, count in zip(RECALLS, interpolated, strict=True)}
        exact_count = len(points) if strategy == "defeatist" else search_tree(strategy)[1]
        yield Row({"strategy": strategy, **cells, "exact": f"{exact_count:,.0f}"})
