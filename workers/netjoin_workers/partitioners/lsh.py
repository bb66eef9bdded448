"""LSH buckets from random hyperplanes."""

import numpy as np

from netjoin_workers.jit import Array


def split_into_buckets(rows: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Return `count` equal-sized arrays of row indices. Each split is by rank, so ties cannot unbalance it."""
    projections = rows @ rng.standard_normal((rows.shape[1], (count - 1).bit_length()), np.float32)

    def split_rows(indices: Array, bucket_count: int, depth: int) -> list[Array]:
        if bucket_count == 1:
            return [indices]
        indices = indices[np.argsort(projections[indices, depth], kind="stable")]
        lower_count = bucket_count // 2
        split = len(indices) * lower_count // bucket_count
        lower_buckets = split_rows(indices[:split], lower_count, depth + 1)
        return lower_buckets + split_rows(indices[split:], bucket_count - lower_count, depth + 1)

    return split_rows(np.arange(len(rows)), min(count, len(rows)), 0)


def select_seeds(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the means of `count` buckets."""
    return np.array([rows[bucket].mean(axis=0) for bucket in split_into_buckets(rows, count, rng)])
