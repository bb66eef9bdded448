"""The negated inner product, by the usual reduction of maximum inner product search to Euclidean search.

With M the greatest right norm, a right row x is embedded as (x / M, sqrt(1 - |x|^2 / M^2)) and a query q as
(q / |q|, 0). Both then have norm 1, and their squared distance is 2 - 2 q.x / (|q| M). A zero query stays at the
origin, at distance 1 from every right row.
"""

from dataclasses import dataclass, field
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
from netjoin_workers.spaces.sums import compute_inner_product

_MIN_SCALE = 1e-150  # a smaller norm is replaced with this, so that no factor overflows


@kernel
def _compute_distances(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return float64 `(pair_count,)`. Subtraction from 0.0, unlike negation, never gives -0.0."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(distances)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        distances[pair] = 0.0 - compute_inner_product(left, left_indices[pair], right, right_indices[pair])
    return distances


@dataclass(frozen=True)
class Dot(Space):
    """Minus the inner product, so that the greatest product is the nearest."""

    longest_right_row: float = field(default=1.0, repr=False)  # M, the greatest right norm

    name = "dot"
    is_symmetric = False
    is_signed = True
    supports_split = True
    sparse_space_name = "sparse dot"
    norm_range = (0.0, 1e150)

    @override
    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Dot:
        return Dot(largest_norm)

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        if left.values.dtype == SPLIT:
            from netjoin_workers.spaces.split_kernels import compute_inner_products

            return 0.0 - compute_inner_products(left.values, right.values, left_indices, right_indices)
        return _compute_distances(left.values, right.values, left_indices, right_indices)

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        norms = vectors.norms
        values = get_nearest_floats(vectors.values)
        if side == "left":
            return EmbeddedRows(1 / np.maximum(norms, _MIN_SCALE), np.zeros(len(norms)), values)
        scale = max(self.longest_right_row, _MIN_SCALE)
        extra_coordinates = np.sqrt(np.maximum(1 - (norms / scale) ** 2, 0))
        return EmbeddedRows(np.full(len(norms), 1 / scale), extra_coordinates, values)

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        scales = np.maximum(norms, _MIN_SCALE) * max(self.longest_right_row, _MIN_SCALE)
        return np.asarray(np.sqrt(np.maximum(2 + 2 * distances / scales, 0) + RADIUS_MARGIN))
