"""Hamming distance, in plain NumPy."""

from typing import override

import numpy as np

from netjoin_workers.core.batching import split_range
from netjoin_workers.spaces.references.base import Array, Reference

_BATCH_VALUES = 1 << 18  # bounds the gathered copies of the rows


class Hamming(Reference):
    relative_tolerance = 0

    def _count_differences(self, left: Array, right: Array) -> Array:
        dtype = np.uint8 if right.shape[1] % 8 else np.uint64
        differences = np.bitwise_count((left ^ right).view(dtype)) if self.space.bits else left != right
        return np.asarray(np.einsum("ij->i", differences, dtype=np.int64))

    @override
    def compute_distances(self, left: Array, left_indices: Array, right: Array, right_indices: Array) -> Array:
        distances = np.empty(len(left_indices))
        for batch in split_range(len(left_indices), _BATCH_VALUES // left.shape[1]):
            distances[batch] = self._count_differences(left[left_indices[batch]], right[right_indices[batch]])
        return distances

    @override
    def find_candidates(self, left: Array, right: Array, max_distances: Array) -> Array:
        masks = [
            self._count_differences(row, right) <= max_distance
            for row, max_distance in zip(left, max_distances, strict=True)
        ]
        return np.array(masks, bool).reshape(len(left), len(right))

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 0.0, dimensions * 1.5e-9 + 3e-8
