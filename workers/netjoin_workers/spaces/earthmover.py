"""The earthmover's distance: the minimum cost of transporting one histogram onto another, both normalised to mass 1."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self, override

import numpy as np

from netjoin_workers.core.errors import OptionError
from netjoin_workers.jit import Array, kernel
from netjoin_workers.spaces.base import EmbeddedRows, Side, Vectors, prefetch_later_pair
from netjoin_workers.spaces.pivots import TRIANGLE_MARGIN, UnverifiedSpace, find_axiom_violation

_MAX_COST = 1e300  # so that a sum of costs is finite
_MAX_SOLVER_ITERATIONS = 2**31 - 1  # in effect no limit, since an early stop would give an inexact distance


@kernel
def _compute_masses(histograms: Array) -> Array:
    """Return the row sums of `(row_count, bin_count)`, as float64 `(row_count,)`; NaN where a bin is negative."""
    masses = np.empty(len(histograms))
    for i in range(len(histograms)):
        total = 0.0
        for column in range(histograms.shape[1]):
            total += histograms[i, column] if histograms[i, column] >= 0 else np.nan
        masses[i] = total
    return masses


@kernel
def _compute_1d_distances(
    left: Array, left_masses: Array, right: Array, right_masses: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Return float64 `(pair_count,)` under the cost |i - j|. The masses are float64 `(row_count,)`."""
    distances = np.empty(len(left_indices))
    for pair in range(len(left_indices)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        i, j = left_indices[pair], right_indices[pair]
        left_mass, right_mass = left_masses[i], right_masses[j]
        flow = total = 0.0
        for column in range(left.shape[1] - 1):
            # Over a common denominator, counts remain integers, so equal distances compare equal.
            flow += left[i, column] * right_mass - right[j, column] * left_mass
            total += abs(flow)
        distances[pair] = total / (left_mass * right_mass)
    return distances


def _validate_cost(cost: Any) -> Array:
    """Return `cost` as a float64 matrix, or raise OptionError."""
    try:
        matrix = np.array(cost, np.float64, order="C")
    except TypeError, ValueError:
        matrix = np.empty(0)
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise OptionError(f"`cost` is {cost!r:.60}. Pass a square matrix of numbers, with one row for each bin.")
    invalid_entries = np.argwhere(~((matrix >= 0) & (matrix < _MAX_COST)))
    if len(invalid_entries):
        row, column = invalid_entries[0]
        raise OptionError(f"`cost[{row}, {column}]` is {matrix[row, column]}. Costs must be finite and non-negative.")
    if not find_spec("ot"):
        raise OptionError("A `cost` matrix needs POT as its solver: pip install 'netjoin[earthmover]'.")
    return matrix


@dataclass(frozen=True, eq=False)
class Earthmover(UnverifiedSpace):
    """The earthmover's distance between histograms.

    Args:
        cost: `cost[i, j]` is the cost of moving all the mass from a left row's bin i to a right row's bin j.
            The default is |i - j|.
    """

    cost: Any = None

    name = "earthmover"
    norm_range = (1e-140, 1e140)

    def __post_init__(self) -> None:
        if self.cost is not None and self.pivots is None:  # a fitted copy has been validated already
            object.__setattr__(self, "cost", _validate_cost(self.cost))
            violation = find_axiom_violation(self.cost)  # a metric on the bins gives a metric on the histograms
            object.__setattr__(self, "flaw", violation and f"`cost` {violation}")

    @property
    @override
    def spec(self) -> str:
        if self.cost is None:
            return self.name
        return f"{self.name}(cost=<matrix {hashlib.sha256(self.cost).hexdigest()[:16]}>)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Earthmover) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    @property
    @override
    def is_interpreted(self) -> bool:
        return self.cost is not None

    @property
    @override
    def absolute_error(self) -> float:
        return 1e-7 if self.cost is None else 1e-9 * float(self.cost.max())

    # Under the default cost, it is the Manhattan distance between cumulative sums, which bound far better than pivots.

    @property
    @override
    def p(self) -> float:  # type: ignore[override]
        return 1 if self.cost is None else super().p

    @property
    @override
    def methods(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("kdtree",) if self.cost is None else super().methods

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        if self.cost is None:
            return EmbeddedRows(1 / vectors.norms, values=np.cumsum(vectors.values, axis=1, dtype=np.float64))
        return super().embed(vectors, side)

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        if self.cost is None:
            return distances * (1 + TRIANGLE_MARGIN) + self.absolute_error
        return super().compute_search_radius(distances, norms)

    @override
    def check_dimensions(self, left: int | None, right: int | None) -> str | None:
        if self.cost is not None and {left, right} - {None, 0, len(self.cost)}:
            return f"`cost` is for histograms of {len(self.cost)} bins."
        return super().check_dimensions(left, right)

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return dimensions - 1 if self.cost is None else float(self.cost.max())

    @override
    def compute_norms(self, values: Array) -> Array:
        return _compute_masses(values)

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        for index, reason in super().find_invalid_rows(vectors, side):
            negative_bins = np.flatnonzero(vectors.values[index] < 0)
            yield index, f"a negative mass at position {negative_bins[0]}" if len(negative_bins) else reason

    @override
    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Self:
        self.warn_if_not_metric()
        return super().fit(sample, largest_norm, rng)

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        if self.cost is None:
            return _compute_1d_distances(*left, *right, left_indices, right_indices)
        import ot

        scale = math.ldexp(1.0, math.frexp(self.cost.max())[1])  # the solver's tolerances assume costs near 1
        cost = self.cost / scale
        has_zero_diagonal = not self.cost.diagonal().any()
        distances = np.zeros(len(left_indices))
        for pair, (i, j) in enumerate(zip(left_indices, right_indices, strict=True)):
            source = left.values[i] / left.norms[i]
            target = right.values[j] / right.norms[j]
            if has_zero_diagonal and np.array_equal(source, target):
                continue
            flows = ot.emd(
                source, target, cost, numItermax=_MAX_SOLVER_ITERATIONS, center_dual=False, check_marginals=False
            )
            distances[pair] = scale * max(math.fsum(flows[flows != 0] * cost[flows != 0]), 0.0)
        return distances
