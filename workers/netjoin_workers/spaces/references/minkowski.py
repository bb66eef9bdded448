"""Any p-norm, in plain NumPy and float64."""

from typing import override

import numpy as np
from scipy.spatial.distance import cdist

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, SUBNORMAL_TOLERANCE, Array
from netjoin_workers.spaces.references.dense import DenseReference, compute_norms, subtract_rows


class Minkowski(DenseReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        return compute_norms(subtract_rows(left, right), self.space.p)

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        """Bound with the Manhattan and Chebyshev distances, which need no powers."""
        if self.space.may_be_split:  # the rows have been rounded to float64
            max_distances = max_distances + np.abs(left).sum(axis=1, keepdims=True) * 1e-15
        manhattan_bounds = cdist(left, right, "cityblock") * left.shape[1] ** (1 / self.space.p - 1)
        lower_bounds = np.maximum(manhattan_bounds, cdist(left, right, "chebyshev"))
        return np.asarray(lower_bounds * (1 - RELATIVE_TOLERANCE) > max_distances + SUBNORMAL_TOLERANCE)

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return dimensions * 1.5e-9, dimensions * 1.5e-9 + 1.5e-8
