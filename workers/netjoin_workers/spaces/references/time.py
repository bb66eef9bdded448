"""The difference between two times, each given as (integer seconds, fraction of a second)."""

from typing import override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference


class Time(DenseReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        return np.asarray(np.abs((left - right).sum(axis=1)))

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        return lambda distance: np.abs(distance) * RELATIVE_TOLERANCE + 1e-15

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        """Bound with each time rounded to one float64, less the error of that rounding."""
        differences = np.abs(left.sum(axis=1)[:, None] - right.sum(axis=1))
        lower_bounds = differences * (1 - RELATIVE_TOLERANCE) - 1e-15 * np.abs(right[:, 0])
        return np.asarray(lower_bounds > max_distances + 1e-5)

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 1e-8, 1.2e-8
