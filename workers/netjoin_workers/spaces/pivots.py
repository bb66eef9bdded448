"""Pivot embeddings, for metrics without coordinates: a row is embedded as its distances to an r-net of pivots.

By the triangle inequality, two rows at distance d differ by at most d in their distance to each pivot. Their
embeddings are therefore within d * sqrt(pivot_count), which is all that the shard bounds need.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, override

import numpy as np

from netjoin_workers.jit import Array
from netjoin_workers.spaces.base import EmbeddedRows, Side, Space, Vectors
from netjoin_workers.spaces.points import find_widest_dtype

TRIANGLE_MARGIN = 1e-6  # relative to the distances in a triangle; covers their rounding, even in float32

_PIVOT_COUNT = 8  # more pivots tighten the bounds, but each costs one distance for every row
_CANDIDATES_PER_PIVOT = 16  # peripheral pivots bound best, but with more candidates they would all be outliers
# Pivot distances are clipped at a multiple of a quantile, so that outliers do not set the rounding error.
_HORIZON_QUANTILE = 0.8
_HORIZON_FACTOR = 4

# Samples are smaller where a distance is expensive.
_INTERPRETED_SAMPLE_DIVISOR = 4
_CODE_POINTS_PER_DIVISOR = 100
_MAX_SAMPLE_DIVISOR = 32


def compute_distance_matrix(space: Space, left: Vectors, right: Vectors, left_indices: Array | None = None) -> Array:
    """Return float64 `(left_count, right_count)`: from the left rows, or those at `left_indices`, to the right rows."""
    if left_indices is None:
        left_indices = np.arange(len(left.norms))
    right_count = len(right.norms)
    dtype = find_widest_dtype([left.values.dtype, right.values.dtype])  # the kernels take one dtype
    left, right = (Vectors(values.astype(dtype, copy=False), norms).to_read_only() for values, norms in (left, right))
    distances = space.compute_distances(
        left,
        right,
        left_indices.astype(np.int32).repeat(right_count),
        np.tile(np.arange(right_count, dtype=np.int32), len(left_indices)),
    )
    return distances.reshape(-1, right_count)


def compute_sample_divisor(space: Space, sample: Vectors) -> int:
    """Return the factor by which to reduce sample sizes, which is above 1 where distances are expensive."""
    if space.input_type == "text":  # a pair costs the product of its lengths
        return int(np.clip(sample.values.lengths.mean() // _CODE_POINTS_PER_DIVISOR, 1, _MAX_SAMPLE_DIVISOR))
    return _INTERPRETED_SAMPLE_DIVISOR if isinstance(space, PivotSpace) and space.is_interpreted else 1


def select_pivots(space: Space, sample: Vectors, max_count: int) -> tuple[Vectors, Array]:
    """Return at most `max_count` pivots, and their distances to the candidates: `(pivot_count, candidate_count)`.

    Farthest-first traversal makes them an r-net: for some r they are r apart, and each candidate is within r of one.
    """
    candidates = sample.take(slice(max_count * max(_CANDIDATES_PER_PIVOT // compute_sample_divisor(space, sample), 1)))
    pivot_indices: list[int] = []
    pivot_distances = []
    nearest_pivot_distances = np.full(len(candidates.norms), np.inf)
    while len(pivot_indices) < max_count and nearest_pivot_distances.any():
        index = int(nearest_pivot_distances.argmax())
        pivot_indices.append(index)
        pivot_distances.append(
            compute_distance_matrix(space, candidates, candidates.take(slice(index, index + 1)))[:, 0]
        )
        nearest_pivot_distances = np.minimum(nearest_pivot_distances, pivot_distances[-1])
        nearest_pivot_distances[index] = 0
    return candidates.take(np.array(pivot_indices)), np.array(pivot_distances)


def find_axiom_violation(distances: Array, absolute_error: float = 0.0) -> str | None:
    """Describe how a square matrix of `distances` violates the metric axioms by more than rounding, if it does."""
    max_self_distance = distances.diagonal().max()
    if max_self_distance > absolute_error:
        return f"gives d(a, a) = {max_self_distance:.7g}"
    upper_bounds = distances * (1 + TRIANGLE_MARGIN / 4) + absolute_error / 4
    is_asymmetric = upper_bounds < distances.T
    if is_asymmetric.any():
        a, b = np.argwhere(is_asymmetric)[0]
        return f"is not symmetric: d(a, b) = {distances[a, b]:.7g}, but d(b, a) = {distances[b, a]:.7g}"
    for b in range(len(distances)):
        is_violated = distances > upper_bounds[:, b, None] + upper_bounds[b]
        if is_violated.any():
            a, c = np.argwhere(is_violated)[0]
            return (
                f"breaks the triangle inequality: d(a, c) = {distances[a, c]:.7g}, "
                f"but d(a, b) + d(b, c) = {distances[a, b]:.7g} + {distances[b, c]:.7g}"
            )
    return None


@dataclass(frozen=True)
class PivotSpace(Space):
    """A space with a pivot embedding. A subclass needs to implement only `compute_distances`."""

    max_kdtree_dimensions: ClassVar[int] = 32  # up to this, a compiled distance costs less than a step in a tree
    p: ClassVar[float] = np.inf  # the norm in which the embedding expands no distance

    pivots: Vectors | None = field(default=None, repr=False, compare=False, kw_only=True)
    # Pivot distances are clipped to this, which only contracts the embedding, and bounds its rounding error.
    horizon: float = field(default=0.0, repr=False, compare=False, kw_only=True)

    @property
    def is_interpreted(self) -> bool:
        """Whether each distance is a Python call."""
        return False

    @property
    @override
    def methods(self) -> tuple[str, ...]:  # type: ignore[override]
        """A kd-tree on the embedding has the least overhead, and a vantage-point tree computes the fewest distances."""
        if not self.has_triangle_inequality:
            return ("allpairs",)
        if self.pivots is None or self.is_interpreted or self.pivots.values.shape[1] > self.max_kdtree_dimensions:
            return "vptree", "allpairs"
        return ("kdtree",)

    @override
    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Self:
        pivots, distances = select_pivots(self, sample, _PIVOT_COUNT)
        typical_distance = 1.0
        if distances.any():
            typical_distance = float(np.quantile(distances[distances > 0], _HORIZON_QUANTILE, method="lower"))
        return replace(self, pivots=pivots, horizon=min(_HORIZON_FACTOR * typical_distance, 1e300))

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        assert self.pivots is not None
        if self.has_triangle_inequality:
            coordinates = np.minimum(compute_distance_matrix(self, vectors, self.pivots), self.horizon)
        else:  # no pair can be pruned, so pivot distances would be wasted
            coordinates = np.zeros((len(vectors.norms), 1))
        return EmbeddedRows(np.ones(len(coordinates)), values=coordinates)

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        assert self.pivots is not None
        if not self.has_triangle_inequality:
            return np.full(len(distances), np.inf)
        pivot_error = TRIANGLE_MARGIN * self.horizon + self.absolute_error
        return np.asarray((distances * (1 + TRIANGLE_MARGIN) + pivot_error) * np.sqrt(len(self.pivots.norms)))


@dataclass(frozen=True)
class UnverifiedSpace(PivotSpace):
    """A space whose distances the user defines, so that they may violate the metric axioms."""

    flaw: str | None = field(default=None, repr=False, compare=False, kw_only=True)  # why it is not a metric

    @property
    @override
    def is_symmetric(self) -> bool:  # type: ignore[override]
        return self.flaw is None

    def warn_if_not_metric(self) -> None:
        if self.flaw:
            logging.getLogger("netjoin").warning(
                "netjoin: %s. Pruning is disabled, so the distance of every pair is computed.", self.flaw
            )
