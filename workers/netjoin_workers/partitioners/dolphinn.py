"""Dolphinn's hypercube: each hash is reduced to one bit. The means of its vertices are the seeds for k-means."""

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.partitioners.pstable_hash import PStableHash

_EXTRA_BITS = 2  # vertices fill unevenly, and more of them permit a larger bucket width


def fit_hypercube(rows: Array, vertex_rows: float, rng: np.random.Generator) -> PStableHash:
    """Return a hash under which a typical row's vertex has about `vertex_rows` rows."""
    return PStableHash.fit(rows, int(len(rows) / vertex_rows).bit_length() + _EXTRA_BITS, 1, vertex_rows, rng)


def select_seeds(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the means of the `count` vertices with the most rows."""
    vertices = fit_hypercube(rows, len(rows) / count, rng).compute_keys(rows)
    order = np.argsort(vertices, kind="stable")
    _, starts, sizes = np.unique(vertices[order], return_index=True, return_counts=True)
    means = np.add.reduceat(rows[order], starts) / sizes[:, None].astype(np.float32)
    centres: Array = means[np.argsort(-sizes, kind="stable")[:count]]
    return centres
