"""Cosine distance, 1 - cos, computed as half the squared distance of the unit vectors, so that copies are at 0."""

from typing import override

import numpy as np

from netjoin_workers.jit import Array, kernel
from netjoin_workers.spaces.base import (
    RADIUS_MARGIN,
    EmbeddedRows,
    Side,
    Space,
    Vectors,
    get_nearest_floats,
    prefetch_later_pair,
)
from netjoin_workers.spaces.split_floats import SPLIT
from netjoin_workers.spaces.sums import compute_scaled_squared_distance

_MAX_RECIPROCAL_ERROR = 1e-28  # a smaller squared distance may be only the rounding of 1 / norm
_UNIT_VECTOR_ERROR = 1e-15  # absolute, in the embedding
_SPLIT_UNIT_VECTOR_ERROR = 1e-13  # also covers the imaginary parts, which the embedding omits


@kernel
def _compute_distances(
    left: Array, left_norms: Array, right: Array, right_norms: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Return float64 `(pair_count,)`. The norms are Euclidean, float64 `(row_count,)`."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(distances)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        i, j = left_indices[pair], right_indices[pair]
        total = compute_scaled_squared_distance(left, i, right, j, 1 / left_norms[i], 1 / right_norms[j])
        if 0 < total < _MAX_RECIPROCAL_ERROR:  # 49 * (1 / 49) is not 1, but 49 / 49 is
            total = 0.0
            for column in range(left.shape[1]):
                difference = left[i, column] / left_norms[i] - right[j, column] / right_norms[j]
                total += difference * difference
        distances[pair] = min(total / 2, 2.0)
    return distances


class Cosine(Space):
    """One minus the cosine of the angle between two vectors. Rows are embedded as unit vectors."""

    name = "cosine"
    is_squared = True
    supports_split = True
    is_normalized = True
    sparse_space_name = "sparse cosine"
    norm_range = (1e-300, 1e300)

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return 2.0

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        if left.values.dtype == SPLIT:
            from netjoin_workers.spaces.split_kernels import compute_cosine_distances

            return compute_cosine_distances(*left, *right, left_indices, right_indices)
        return _compute_distances(*left, *right, left_indices, right_indices)

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        return EmbeddedRows(1 / vectors.norms, values=get_nearest_floats(vectors.values))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        embedding_error = _SPLIT_UNIT_VECTOR_ERROR if self.may_be_split else _UNIT_VECTOR_ERROR
        return np.asarray(np.sqrt(2 * distances) * (1 + RADIUS_MARGIN) + embedding_error)
