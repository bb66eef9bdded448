"""Hyperbolic distance in the Poincaré ball: 2 asinh(|x - y| / sqrt((1 - |x|^2) (1 - |y|^2)))."""

import math
from collections.abc import Iterator
from typing import override

import numpy as np

from netjoin_workers.jit import Array, kernel
from netjoin_workers.spaces.base import Side, Vectors
from netjoin_workers.spaces.euclidean import Euclidean

_MAX_BOUNDED_DISTANCE = 600  # up to this, sinh(distance / 2)^2 fits in float64


@kernel
def _compute_lorentz_factors(values: Array) -> Array:
    """Return 1 / sqrt(1 - |x|^2) for each row of `(row_count, dimensions)`, as float64 `(row_count,)`.

    Hyperbolic embeddings lie near the boundary, where the difference cancels, so the sum is compensated.
    """
    factors = np.empty(len(values))
    for i in range(len(values)):
        remainder, compensation = 1.0, 0.0
        for column in range(values.shape[1]):
            value = np.float64(values[i, column])
            high = np.float64(np.float32(value))  # its square is exact
            square = high * high
            next_remainder = remainder - square
            compensation += (remainder - next_remainder) - square - (value - high) * (value + high)
            remainder = next_remainder
        factors[i] = 1 / np.sqrt(remainder + compensation)
    return factors


@kernel
def _convert_to_hyperbolic(
    distances: Array, left_factors: Array, right_factors: Array, left_indices: Array, right_indices: Array
) -> None:
    """Convert Euclidean float64 `(pair_count,)` `distances` in place, given float64 `(row_count,)` Lorentz factors."""
    for pair in range(len(distances)):
        factor = left_factors[left_indices[pair]] * right_factors[right_indices[pair]]
        distances[pair] = 2 * math.asinh(distances[pair] * factor)


class Poincare(Euclidean):
    """Hyperbolic distance between rows inside the unit ball, at curvature -1.

    The embedding is the identity, since a hyperbolic ball is a Euclidean ball. A row's norm is its Lorentz factor.
    """

    name = "poincare"
    supports_split = False

    @override
    def compute_norms(self, values: Array) -> Array:
        return _compute_lorentz_factors(values)

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        for index in self._find_invalid_norms(vectors.norms):
            length = math.hypot(*vectors.values[index])
            yield index, f"a length of {length:.9g}, where poincare takes only points inside the unit ball"

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        distances = super().compute_distances(left, right, left_indices, right_indices)
        _convert_to_hyperbolic(distances, left.norms, right.norms, left_indices, right_indices)
        return distances

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        """Return the Euclidean distance to the farthest point of each hyperbolic ball, which is towards the origin."""
        half_distances = np.minimum(distances, _MAX_BOUNDED_DISTANCE) / 2
        sinh, cosh = np.sinh(half_distances), np.cosh(half_distances)
        complements = norms**-2.0  # 1 - |x|^2
        euclidean_norms = np.sqrt(np.maximum(1 - complements, 0) + 1e-15)
        radii = complements * sinh * (sinh * euclidean_norms + cosh) / (1 + complements * sinh**2)
        return np.where(distances < _MAX_BOUNDED_DISTANCE, super().compute_search_radius(radii, norms), np.inf)
