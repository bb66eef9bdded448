"""Euclidean distance."""

from typing import override

import numpy as np

from netjoin_workers.core.batching import split_range
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.spaces.base import (
    RADIUS_MARGIN,
    SAFE_SQUARED_NORM_RANGE,
    SUBNORMAL_MARGIN,
    EmbeddedRows,
    Side,
    Space,
    Vectors,
    compute_rescaled_norm,
    get_nearest_floats,
    prefetch_later_pair,
)
from netjoin_workers.spaces.split_floats import SPLIT
from netjoin_workers.spaces.sums import compute_squared_distance

_SPLIT_BATCH_VALUES = 1 << 16  # bounds the temporary matrix of differences


@kernel
def _compute_distances(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return float64 `(pair_count,)`."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(distances)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        # Adding 0 promotes to int64, as in the other callers, so the callee is compiled once.
        i, j = left_indices[pair] + 0, right_indices[pair] + 0
        total = compute_squared_distance(left, i, right, j)
        needs_rescaling = left.itemsize == 8 and (
            total < SAFE_SQUARED_NORM_RANGE[0] or total > SAFE_SQUARED_NORM_RANGE[1]
        )
        distances[pair] = compute_rescaled_norm(left, i, right, j, 1.0) if needs_rescaling else np.sqrt(total)
    return distances


class Euclidean(Space):
    """The 2-norm of the difference between two vectors. The embedding is the identity."""

    name = "euclidean"
    supports_split = True

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        if left.values.dtype != SPLIT:
            return self.compute_unsplit_distances(left.values, right.values, left_indices, right_indices)
        from netjoin_workers.spaces.split_kernels import subtract_rows

        # Subtract at full precision, then take the distance of each difference from the origin.
        distances = np.empty(len(left_indices))
        origin = make_read_only(np.zeros((1, left.values.shape[1])))
        for batch in split_range(len(distances), _SPLIT_BATCH_VALUES // origin.size + 1):
            differences = subtract_rows(left.values, right.values, left_indices[batch], right_indices[batch])
            indices = np.arange(len(differences), dtype=np.int32)
            distances[batch] = self.compute_unsplit_distances(
                make_read_only(differences), origin, indices, np.zeros_like(indices)
            )
        return distances

    def compute_unsplit_distances(self, left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
        """Return what `compute_distances` does, for matrices that are not SPLIT."""
        return _compute_distances(left, right, left_indices, right_indices)

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        return EmbeddedRows(np.ones(len(vectors.norms)), values=get_nearest_floats(vectors.values))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        return self.add_split_error(distances, norms) * (1 + RADIUS_MARGIN) + SUBNORMAL_MARGIN

    def add_split_error(self, distances: Array, norms: Array) -> Array:
        """Increase `distances` by the error of embedding both SPLIT rows as their nearest float64.

        Each row moves by at most 2^-53 of its norm, and the right norm is within the distance of the left norm.
        """
        return distances + norms * 2.0**-52 * 1.001 if self.may_be_split else distances
