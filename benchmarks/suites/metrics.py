"""User-defined metrics against scikit-learn's BallTree, and the growth of the metric trees' distance counts."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numba
import numpy as np
from sklearn.neighbors import BallTree, NearestNeighbors

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process
from benchmarks.suites._method_cost import measure_join_cost

ROW_COUNT = 200_000
QUERY_COUNT = 5000  # for the peers, and for counting distances
GROWTH_SIZES = 2500, 10_000, 40_000, 160_000
METRIC_TREES = "vptree", "covertree", "navnet"


@numba.njit
def compute_manhattan(left, right):
    total = 0.0
    for axis in range(len(left)):
        total += abs(left[axis] - right[axis])
    return total


@numba.njit
def compute_euclidean(left, right):
    total = 0.0
    for axis in range(len(left)):
        total += (left[axis] - right[axis]) ** 2
    return np.sqrt(total)


@numba.njit
def compute_haversine(left, right):
    latitude_term = np.sin((left[0] - right[0]) / 2) ** 2
    longitude_term = np.cos(left[0]) * np.cos(right[0]) * np.sin((left[1] - right[1]) / 2) ** 2
    return 2 * np.arcsin(np.sqrt(min(latitude_term + longitude_term, 1.0)))


FUNCTIONS: dict[str, Callable] = {
    "euclidean": compute_euclidean,
    "manhattan": compute_manhattan,
    "haversine": compute_haversine,
}


def generate_cases(options: Namespace) -> Iterator[Case]:
    for name, metric, method in (
        ("uniform 2", "euclidean", "auto"),
        ("uniform 3", "manhattan", "auto"),
        ("clustered 5", "euclidean", "auto"),
        ("halves of the cities", "haversine", "auto"),
        ("uniform 3", "manhattan", "vptree"),
    ):
        for k in (1, 10):
            case_name = f"speed, {name}, {metric}, k={k}, {method}"
            yield Case(case_name, compare_with_ball_tree, options.data, name, metric, k, method)
    yield Case("growth", count_distances, [options.data.scale_rows(size) for size in GROWTH_SIZES])


def generate_inputs(data: DataDirectory) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng, shape = np.random.default_rng(0), (2, data.scale_rows(ROW_COUNT))
    clusters = 10 * rng.normal(size=(50, 5))[rng.integers(50, size=shape)] + rng.normal(size=(*shape, 5))
    cities = rng.permutation(np.radians(data.read_cities()))
    uniform = {f"uniform {dimensions}": tuple(rng.random((*shape, dimensions))) for dimensions in (2, 3)}
    return uniform | {"clustered 5": tuple(clusters), "halves of the cities": (cities[::2], cities[1::2])}


def compare_with_ball_tree(data: DataDirectory, name: str, metric: str, k: int, method: str) -> Iterator[Row]:
    """netjoin receives the metric as a Numba function, and scikit-learn uses its built-in implementation."""
    left, right = generate_inputs(data)[name]
    queries, join = left[:QUERY_COUNT], partial(netjoin.join, metric=FUNCTIONS[metric], method=method)
    join(left[:6000], right[:6000], shard_rows=3000)
    fraction, estimator = len(queries) / len(left), NearestNeighbors(algorithm="ball_tree", metric=metric, n_jobs=-1)
    baselines = {
        "BallTree": Baseline(lambda tree: tree.query(queries, k), fraction, partial(BallTree, right, 40, metric)),
        "n_jobs=-1": Baseline(lambda tree: tree.kneighbors(queries, k), fraction, partial(estimator.fit, right)),
    }
    row, results = compare_in_process(lambda: join(left, right, k=k).to_arrays(), baselines, target=5)
    actual = results["netjoin"].distances[: len(queries)]
    np.testing.assert_allclose(actual, results["BallTree"][0], rtol=1e-9, atol=1e-15)
    yield row


def count_distances(sizes: list[int]) -> Iterator[Row]:
    """Count distances per query, excluding the build, on a cube that is rotated into 20 dimensions."""
    rng = np.random.default_rng(0)
    for size in sizes:
        points = rng.random((size + QUERY_COUNT, 3)) @ np.linalg.qr(rng.normal(size=(20, 3)))[0].T
        costs = {method: measure_join_cost(*np.split(points, [QUERY_COUNT]), method=method) for method in METRIC_TREES}
        cells = {method: f"{cost.distances_per_query:.0f}" for method, cost in costs.items()}
        doubling_dimension = costs["vptree"].report["plan"]["measures"]["doubling_dimension"]
        yield Row({"right rows": f"{size:,}", **cells, "doubling dimension": f"{doubling_dimension:.1f}"})
