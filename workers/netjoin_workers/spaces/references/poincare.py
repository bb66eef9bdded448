"""Distance in the Poincaré ball, by the textbook formula."""

from typing import override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, SUBNORMAL_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference, compute_norms

_MIN_COMPLEMENT = 1e-17  # 1 - |x|^2 may round to 0 for a row just inside the ball


class Poincare(DenseReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        left_complements = np.maximum(1 - np.vecdot(left, left), _MIN_COMPLEMENT)
        right_complements = np.maximum(1 - np.vecdot(right, right), _MIN_COMPLEMENT)
        roots = compute_norms(left - right) * np.sqrt(2 / (left_complements * right_complements))
        return np.asarray(np.log1p(roots * (roots + np.sqrt(roots**2 + 2))))  # arccosh(1 + roots^2)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        """Scale with the norms, 1 / sqrt(1 - |x|^2), since that difference cancels near the boundary."""
        relative_tolerance = RELATIVE_TOLERANCE + 1e-14 * (left_norm**2 + right_norm**2)
        return lambda distance: np.abs(distance) * relative_tolerance + SUBNORMAL_TOLERANCE

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 0.0, dimensions * 1e-8 + 2e-7
