"""The earthmover's distance, from cumulative sums or by POT."""

from typing import override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference

_MAX_POTENTIAL_COUNT = 16  # each tightens the lower bound, and costs two passes over all pairs


def _normalize_histograms(histograms: Array) -> Array:
    return np.asarray(histograms / histograms.sum(axis=1, keepdims=True))


class Earthmover(DenseReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        left, right = _normalize_histograms(left), _normalize_histograms(right)
        cost = self.space.cost
        if cost is None:
            return np.asarray(np.abs(np.cumsum(left - right, axis=1)).sum(axis=1))
        import ot

        scale = float(cost.max()) or 1.0
        pairs = zip(left, right, strict=True)
        return np.array([scale * ot.emd2(source, target, cost / scale, numItermax=10**9) for source, target in pairs])

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        """Bound by duality: if u[i] + v[j] <= cost[i, j], no transport from a to b costs less than a.u + b.v."""
        left, right = _normalize_histograms(left), _normalize_histograms(right)
        cost = self.space.cost
        if cost is None:
            bins = np.arange(left.shape[1])
            lower_bounds = np.abs((left @ bins)[:, None] - right @ bins)
        else:
            lower_bounds = np.zeros((len(left), len(right)))
            potentials = cost.T[:: len(cost) // _MAX_POTENTIAL_COUNT + 1]
            for u in (*potentials, *-potentials):
                v = (cost - u[:, None]).min(axis=0)
                np.maximum(lower_bounds, (left @ u)[:, None] + right @ v, out=lower_bounds)
        return np.asarray(lower_bounds - self.get_tolerance(1, 1)(lower_bounds) > max_distances)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        absolute_tolerance = 1e-7 if self.space.cost is None else 1e-9 * self.space.cost.max()
        return lambda distance: np.abs(distance) * RELATIVE_TOLERANCE + absolute_tolerance

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 0.0, dimensions * 1e-8 if self.space.cost is None else 1e-4 + dimensions**2 * 5e-8
