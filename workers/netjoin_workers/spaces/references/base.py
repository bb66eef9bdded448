"""The `Reference` interface: what the audit needs from a metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

type Array = np.ndarray[Any, Any]
type Rows = Any  # a `(row_count, dimensions)` matrix, or `Ragged`
type Tolerance = Callable[[Any], Any]  # from a distance, or an array of them, to the permitted absolute error

RELATIVE_TOLERANCE = 1e-11  # far above the float64 error of a sum over a row
SUBNORMAL_TOLERANCE = 1e-320  # absolute; a relative tolerance underflows for subnormal distances


@dataclass(frozen=True)
class Reference(ABC):
    """A slow, plain implementation of one metric."""

    space: Any  # only its options and flags may be read

    # It is 0 where distances are exact, so that the audit detects a missing pair at exactly the radius.
    relative_tolerance: ClassVar[float] = RELATIVE_TOLERANCE

    @abstractmethod
    def compute_distances(self, left: Rows, left_indices: Array, right: Rows, right_indices: Array) -> Array:
        """Return the distance between each `left[left_indices[i]]` and `right[right_indices[i]]`, as float64."""

    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        """Return how much two correct computations of a distance may differ, for rows of at most these norms."""
        return lambda distance: (np.abs(distance) + 1e-309) * self.relative_tolerance

    def find_candidates(self, left: Rows, right: Rows, max_distances: Array) -> Array:
        """Return bool `(left_count, right_count)`: False only where a distance exceeds its left row's maximum."""
        return np.ones((len(left), len(right)), bool)

    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        """Return the rough seconds for `find_candidates` and its candidates' distances: per right row, per pair."""
        return 0.0, dimensions * 5e-9 + 1e-7
