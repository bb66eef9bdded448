"""Ulam's distance, from the longest increasing subsequence."""

from bisect import bisect_left
from typing import override

import numpy as np

from netjoin_workers.spaces.references.base import Array
from netjoin_workers.spaces.references.dense import DenseReference


class Ulam(DenseReference):
    relative_tolerance = 0

    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        left_ranks = left.argsort(axis=1).argsort(axis=1)
        distances = []
        for right_positions in np.take_along_axis(right.argsort(axis=1), left_ranks, 1).tolist():
            tails: list[int] = []  # the smallest last item of an increasing subsequence of each length
            for position in right_positions:
                length = bisect_left(tails, position)
                tails[length : length + 1] = [position]
            distances.append(len(right_positions) - len(tails))
        return np.array(distances, np.float64)

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 0.0, dimensions * 2.5e-7 + 1e-6
