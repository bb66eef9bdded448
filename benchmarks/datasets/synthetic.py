"""Seeded synthetic point clouds."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from benchmarks.datasets.parquet import ROW_GROUP_ROWS, to_vector_column


def draw_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def draw_zipf(rng: np.random.Generator, value_count: int, size: int) -> np.ndarray:
    """Draw `size` integers in [0, value_count), where i has a probability of roughly 1 / (i + 1), up to a factor."""
    return (value_count ** rng.random(size)).astype(np.int64) - 1


def generate_uniform(row_count: int, dimensions: int) -> np.ndarray:
    return np.random.default_rng(0).random((row_count, dimensions), np.float32)


def generate_clustered(row_count: int, dimensions: int) -> np.ndarray:
    """1,000 Gaussian clusters with log-normal sizes and widths, in random row order."""
    rng = np.random.default_rng(0)
    weights, widths = rng.lognormal(0, 1, 1000), 0.01 * rng.lognormal(0, 0.7, (1000, 1))
    labels = rng.choice(1000, row_count, p=weights / weights.sum())
    noise = draw_normal(rng, row_count, dimensions)
    return (rng.random((1000, dimensions))[labels] + widths[labels] * noise).astype(np.float32)


DISTRIBUTIONS = {"uniform": generate_uniform, "clustered": generate_clustered}


def generate_manifold_pair(
    manifold: str, intrinsic_dimensions: int, dimensions: int, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return queries and points on a randomly rotated "plane" or "sphere". Each query is a perturbed point."""
    rng = np.random.default_rng(0)
    if manifold == "plane":
        points = rng.random((row_count, intrinsic_dimensions))
    else:
        points = rng.standard_normal((row_count, intrinsic_dimensions + 1))
    queries = points + 0.1 * row_count ** (-1 / intrinsic_dimensions) * rng.standard_normal(points.shape)
    if manifold == "sphere":
        queries, points = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (queries, points))
    rotation = np.linalg.qr(rng.standard_normal((dimensions, points.shape[1])))[0].T
    return (queries @ rotation).astype(np.float32), (points @ rotation).astype(np.float32)


def generate_skewed_clusters(
    row_count: int, dimensions: int, cluster_count: int = 41, noise: float = 0.0
) -> Iterator[pa.Table]:
    """Yield row groups of distinct rows, in clusters of intrinsic dimension 12. One cluster has 60% of the rows.

    `noise` is added in all dimensions, so that a query in the large cluster must probe many cells.
    """
    rng = np.random.default_rng(0)
    centres = 3 * draw_normal(rng, cluster_count, dimensions)
    bases = draw_normal(rng, cluster_count, 12, dimensions) / 3.5
    weights = [0.6] + [0.4 / (cluster_count - 1)] * (cluster_count - 1)
    for start in range(0, row_count, ROW_GROUP_ROWS):
        labels = rng.choice(cluster_count, min(ROW_GROUP_ROWS, row_count - start), p=weights)
        matrix = centres[labels]
        for label, basis in enumerate(bases):
            indices = np.flatnonzero(labels == label)
            matrix[indices] += draw_normal(rng, len(indices), 12) @ basis
        if noise:
            matrix += noise * draw_normal(rng, *matrix.shape)
        yield pa.table({"vector": to_vector_column(matrix)})
