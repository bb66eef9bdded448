"""In-memory point sets of a chosen size, for the suites that compare netjoin's methods."""

from functools import partial

import numpy as np

from benchmarks.datasets.catalog import DataDirectory
from benchmarks.datasets.public import VECTOR_METRICS
from benchmarks.datasets.synthetic import DISTRIBUTIONS, generate_manifold_pair


def generate_plane(row_count: int, intrinsic_dimensions: int) -> np.ndarray:
    return generate_manifold_pair("plane", intrinsic_dimensions, 64, row_count)[1]


GENERATORS = {
    f"{name} {dimensions}": partial(generate, dimensions=dimensions)
    for dimensions in (3, 8)
    for name, generate in DISTRIBUTIONS.items()
} | {f"plane {dimensions} in 64": partial(generate_plane, intrinsic_dimensions=dimensions) for dimensions in (3, 8)}
SAMPLE_METRICS = dict.fromkeys(GENERATORS, "euclidean") | {"cities": "haversine"} | VECTOR_METRICS


def load_sample(data: DataDirectory, name: str, max_rows: int) -> np.ndarray:
    if name in GENERATORS:
        return GENERATORS[name](max_rows)
    points = data.read_cities() if name == "cities" else data.read_vectors(name)
    return points[np.sort(np.random.default_rng(0).permutation(len(points))[:max_rows])]
