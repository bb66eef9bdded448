"""Exact self-joins of arrays in 2 to 8 dimensions, against cKDTree, pykdtree and BallTree."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from sklearn.neighbors import BallTree

import netjoin
from benchmarks.datasets.synthetic import DISTRIBUTIONS
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process

EARTH_RADIUS_METRES = 6_371_008.8
WARM_UP_ROWS = 300_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--query-fraction", type=float, default=0.1, help="of the queries that the slow peers run")


def generate_cases(options: Namespace) -> Iterator[Case]:
    for row_count, dimensions in ((5_000_000, 3), (500_000, 8)):
        row_count = options.data.scale_rows(row_count)
        for name, generate in DISTRIBUTIONS.items():
            generate_points = partial(generate, row_count, dimensions)
            for k in (1, 10):
                case_name = f"{row_count:,} x {dimensions} {name}, k={k}"
                yield Case(case_name, compare_euclidean, generate_points, k, options.query_fraction)
    for k in (1, 10):
        yield Case(f"cities, k={k}", compare_haversine, options.data.read_cities, k, options.query_fraction)


def create_kd_trees(points: np.ndarray, k: int, query_fraction: float) -> dict[str, Baseline]:
    """Both use all cores, and also return each query itself. cKDTree's fast build does not slow these queries."""
    queries = points[: round(query_fraction * len(points))]
    build_scipy_tree = partial(cKDTree, points, balanced_tree=False, compact_nodes=False)
    return {
        "cKDTree": Baseline(lambda tree: tree.query(queries, k + 1, workers=-1), query_fraction, build_scipy_tree),
        "pykdtree": Baseline(lambda tree: tree.query(queries, k + 1), query_fraction, partial(KDTree, points)),
    }


def run_self_join(points: np.ndarray, k: int, metric: str) -> np.ndarray:
    return netjoin.join(points, k=k, metric=metric, progress=False).to_arrays().distances


def compare_euclidean(generate_points: Callable[[], np.ndarray], k: int, query_fraction: float) -> Iterator[Row]:
    points = generate_points()
    run_self_join(points[:WARM_UP_ROWS], k, "euclidean")
    run_netjoin = partial(run_self_join, points, k, "euclidean")
    row, results = compare_in_process(run_netjoin, create_kd_trees(points, k, query_fraction), target=3)
    expected = results["cKDTree"][0][:, 1:]
    np.testing.assert_allclose(results["netjoin"][: len(expected)], expected, rtol=1e-12)
    yield row


def compare_haversine(read_degrees: Callable[[], np.ndarray], k: int, query_fraction: float) -> Iterator[Row]:
    """The kd-trees receive unit vectors and return chord lengths. Neither conversion is timed."""
    degrees = read_degrees()
    radians = np.radians(degrees)
    latitude, longitude = radians.T
    unit_vectors = np.column_stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    )
    run_netjoin, kd_trees = partial(run_self_join, degrees, k, "haversine"), create_kd_trees(unit_vectors, k, 1.0)
    # The job is so short that starting thread pools would distort its time.
    run_netjoin()
    for label, kd_tree in kd_trees.items():
        kd_tree.measure(label)
    row, results = compare_in_process(run_netjoin, kd_trees, target=1.5)
    expected = 2 * EARTH_RADIUS_METRES * np.arcsin(results["cKDTree"][0][:, 1:] / 2)
    np.testing.assert_allclose(results["netjoin"], expected, atol=1e-6)
    yield row

    queries, build = radians[:: round(5 / query_fraction)], partial(BallTree, radians, metric="haversine")
    ball_tree = Baseline(lambda tree: tree.query(queries, k + 1), len(queries) / len(radians), build)
    yield compare_in_process(run_netjoin, {"BallTree": ball_tree}, target=100)[0]
