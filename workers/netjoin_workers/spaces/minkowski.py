"""The p-norm of a difference, for p from 1 (Manhattan) to infinity (Chebyshev)."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, override

import numpy as np

from netjoin_workers.core.registry import declare_number
from netjoin_workers.jit import Array, ir_inline_jit, kernel
from netjoin_workers.spaces.base import SAFE_SQUARED_NORM_RANGE, SUBNORMAL_MARGIN, Vectors, prefetch_later_pair
from netjoin_workers.spaces.euclidean import Euclidean

_MAX_INTEGER_EXPONENT = 64  # up to this, a power is computed by multiplication instead of `pow`


@ir_inline_jit
def _sum_powers(left: Array, i: int, right: Array, j: int, p: float, scale: float) -> float:
    """Return the sum of `(abs(left[i] - right[j]) / scale) ** p`."""
    total = 0.0
    integer_p = int(p) if p <= _MAX_INTEGER_EXPONENT and p == int(p) else 0
    for column in range(left.shape[1]):
        term = abs(np.float64(left[i, column]) - right[j, column]) / scale
        total += term**integer_p if integer_p else term**p
    return total


@kernel
def _compute_distances(left: Array, right: Array, left_indices: Array, right_indices: Array, p: float) -> Array:
    """Return float64 `(pair_count,)`."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(distances)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        i, j = left_indices[pair], right_indices[pair]
        total, max_term = 0.0, 0.0
        for column in range(left.shape[1]):
            term = abs(np.float64(left[i, column]) - right[j, column])
            total, max_term = total + term, max(max_term, term)
        if p == 1 or p == np.inf or total == max_term:
            distances[pair] = total if p == 1 else max_term
            continue
        for scale in (1.0, max_term):  # rescale only on overflow or underflow, so that integer rows tie exactly
            total = _sum_powers(left, i, right, j, p, scale)
            distances[pair] = scale * total ** (1 / p)
            if SAFE_SQUARED_NORM_RANGE[0] < total < SAFE_SQUARED_NORM_RANGE[1]:
                break
    return distances


@dataclass(frozen=True)
class Minkowski(Euclidean):
    """The p-norm of the difference between two vectors.

    The embedding is the identity. Trees prune in the p-norm; other bounds use its ratio to the Euclidean norm.

    Args:
        p: The exponent, from 1 to infinity.
    """

    p: float = declare_number(2, 1)
    dimensions: int = field(default=1, repr=False, kw_only=True)

    name = "minkowski"
    methods = ("kdtree",)

    def __post_init__(self) -> None:
        if self.p == "inf":  # type: ignore[comparison-overlap]
            object.__setattr__(self, "p", math.inf)
        super().__post_init__()

    @override
    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Self:
        return replace(self, dimensions=sample.values.shape[1])

    @override
    def compute_unsplit_distances(self, left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
        if self.p == 2:
            return super().compute_unsplit_distances(left, right, left_indices, right_indices)
        return _compute_distances(left, right, left_indices, right_indices, float(self.p))

    @override
    def add_split_error(self, distances: Array, norms: Array) -> Array:
        """Scale the error by the ratio of the two norms, since trees convert the search radius back to the p-norm."""
        return super().add_split_error(distances, norms * self.dimensions ** abs(0.5 - 1 / self.p))

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        max_norm_ratio = self.dimensions ** max(0.5 - 1 / self.p, 0)
        return super().compute_search_radius((distances + SUBNORMAL_MARGIN) * max_norm_ratio, norms)


@dataclass(frozen=True)
class Manhattan(Minkowski):
    """The sum of the absolute differences between two vectors."""

    p: float = field(default=1, repr=False, init=False)

    name = "manhattan"


@dataclass(frozen=True)
class Chebyshev(Minkowski):
    """The greatest absolute difference between two vectors."""

    p: float = field(default=math.inf, repr=False, init=False)

    name = "chebyshev"
