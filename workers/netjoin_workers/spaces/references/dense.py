"""The base class of references for rows of one length."""

from abc import abstractmethod
from typing import override

import numpy as np

from netjoin_workers.core.batching import split_array, split_range
from netjoin_workers.spaces.references.base import Array, Reference

_BATCH_VALUES = 1 << 17  # bounds the float64 temporaries
_MIN_BATCH_ROWS = 256  # so that a matrix product stays efficient


def compute_norms(rows: Array, p: float = 2) -> Array:
    """Return the p-norm of each row, rescaled so that no power overflows or underflows."""
    scales = np.abs(rows).max(axis=1, keepdims=True, initial=0)
    return np.asarray(scales[:, 0] * np.linalg.norm(rows / np.where(scales > 0, scales, 1), p, axis=1))


def subtract_rows(left: Array, right: Array) -> Array:
    """Return real differences. A complex value represents the sum of its parts, which one float64 cannot hold."""
    differences: Array = left - right
    return differences.real + differences.imag if np.iscomplexobj(differences) else differences


class DenseReference(Reference):
    """Processes matrices in batches of float64 rows."""

    @abstractmethod
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        """Return the distance between each `left[i]` and `right[i]`."""

    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        """Return bool `(left_count, right_count)`: True where a cheap lower bound exceeds the left row's maximum.

        `max_distances` has shape `(left_count, 1)`.
        """
        return np.zeros((len(left), len(right)), bool)

    @override
    def compute_distances(self, left: Array, left_indices: Array, right: Array, right_indices: Array) -> Array:
        dtype = np.result_type(left, right, np.float64)
        distances = np.empty(len(left_indices))
        for batch in split_range(len(left_indices), _BATCH_VALUES // max(left.shape[1], right.shape[1])):
            distances[batch] = self.compute_paired_distances(
                left[left_indices[batch]].astype(dtype), right[right_indices[batch]].astype(dtype)
            )
        return distances

    @override
    def find_candidates(self, left: Array, right: Array, max_distances: Array) -> Array:
        left = left.real.astype(np.float64)
        batch_rows = max(_BATCH_VALUES // max(right.shape[1], len(left)), _MIN_BATCH_ROWS)
        with np.errstate(all="ignore"):  # a bound that overflows prunes nothing, so its pair remains a candidate
            masks = [
                self.find_prunable_pairs(left, batch.real.astype(np.float64), max_distances[:, None])
                for batch in split_array(right, batch_rows)
            ]
        return ~np.concatenate(masks, axis=1)
