"""Sets and sparse vectors, as SciPy's sparse matrices."""

from abc import abstractmethod
from typing import Any, override

import numpy as np
from scipy.sparse import csr_array

from netjoin_workers.core.batching import split_by_weight, split_range
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, Array, Reference, Rows, Tolerance
from netjoin_workers.spaces.references.vectors import Cosine, Dot

_BATCH_ITEMS = 1 << 18  # bounds the non-zeros of a temporary matrix


def _sum_rows(values: Array, starts: Array) -> Array:
    row_count = len(starts) - 1
    return np.bincount(np.repeat(np.arange(row_count), np.diff(starts)), values, row_count)


class _SparseReference(Reference):
    @abstractmethod
    def get_terms(self, rows: Rows) -> tuple[Array, Array]:
        """Return the term ids and the weights of all rows, concatenated."""

    @abstractmethod
    def compute_paired_distances(self, left: Any, right: Any) -> Array:
        """Return the distance between each `left[i]` and `right[i]`, for two CSR arrays."""

    @abstractmethod
    def compute_lower_bounds(self, products: Array, left_lengths: Array, right_lengths: Array) -> Array:
        """Return a lower bound on the distance of rows with these inner products and numbers of terms."""

    @override
    def compute_distances(self, left: Rows, left_indices: Array, right: Rows, right_indices: Array) -> Array:
        distances = np.empty(len(left_indices))
        for batch in split_by_weight(left.lengths[left_indices] + right.lengths[right_indices], _BATCH_ITEMS):
            rows = Ragged.concatenate([left[left_indices[batch]], right[right_indices[batch]]])
            term_ids, weights = self.get_terms(rows)
            vocabulary, columns = np.unique(term_ids, return_inverse=True)
            matrix = csr_array((weights, columns, rows.starts), (len(rows), len(vocabulary) + 1), copy=True)
            pair_count = len(rows) // 2
            distances[batch] = self.compute_paired_distances(matrix[:pair_count], matrix[pair_count:])
        return distances

    def _create_matrices(self, left: Rows, right: Rows) -> tuple[Any, Any]:
        """Return both sides as CSR arrays whose columns are the terms of `left`."""
        left_term_ids, left_weights = self.get_terms(left)
        vocabulary, left_columns = np.unique(left_term_ids, return_inverse=True)
        column_count = len(vocabulary) + 1
        left_matrix = csr_array((left_weights, left_columns, left.starts), (len(left), column_count), copy=True)

        right_term_ids, right_weights = self.get_terms(right)
        is_shared = np.isin(right_term_ids, vocabulary)
        right_columns = np.searchsorted(vocabulary, right_term_ids[is_shared])
        right_starts = np.append(0, np.cumsum(is_shared))[right.starts]
        right_matrix = csr_array((right_weights[is_shared], right_columns, right_starts), (len(right), column_count))
        return left_matrix, right_matrix

    @override
    def find_candidates(self, left: Rows, right: Rows, max_distances: Array) -> Array:
        """Omit rows that share no term if they only tie with the maximum, since all of them are at one distance."""
        left_matrix, right_matrix = self._create_matrices(left, right)
        right_transpose = right_matrix.T.tocsr()
        disjoint_distance = 0 if self.space.is_signed else 1
        is_candidate = np.zeros((len(left), len(right)), bool)
        is_candidate[max_distances > disjoint_distance] = True
        for batch in split_range(len(left), _BATCH_ITEMS // (len(right) + 1) + 4):
            products = (left_matrix[batch] @ right_transpose).tocoo()
            i, j = products.row + batch.start, products.col
            lower_bounds = self.compute_lower_bounds(products.data, left.lengths[i], right.lengths[j])
            is_candidate[i, j] = lower_bounds <= max_distances[i]
        return is_candidate

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return dimensions * 6e-8, dimensions * 5e-10 + 1e-9


class Jaccard(_SparseReference):
    relative_tolerance = 0  # a distance is one division of two counts

    @override
    def get_terms(self, rows: Rows) -> tuple[Array, Array]:
        return rows.items, np.ones(len(rows.items))

    @override
    def compute_paired_distances(self, left: Any, right: Any) -> Array:
        return np.asarray((left != right).sum(axis=1) / left.maximum(right).sum(axis=1))

    @override
    def compute_lower_bounds(self, products: Array, left_lengths: Array, right_lengths: Array) -> Array:
        return np.asarray(1 - products / (left_lengths + right_lengths - products) - RELATIVE_TOLERANCE)


class SparseDot(_SparseReference):
    @override
    def get_terms(self, rows: Rows) -> tuple[Array, Array]:
        return rows.items["index"], rows.items["value"]

    @override
    def compute_paired_distances(self, left: Any, right: Any) -> Array:
        return np.asarray(-(left * right).sum(axis=1))

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        return Dot(self.space).get_tolerance(left_norm, right_norm)

    @override
    def compute_lower_bounds(self, products: Array, left_lengths: Array, right_lengths: Array) -> Array:
        return np.asarray(-products - np.abs(products) * RELATIVE_TOLERANCE)


class SparseCosine(_SparseReference):
    @override
    def get_terms(self, rows: Rows) -> tuple[Array, Array]:
        values, lengths = rows.items["value"], rows.lengths
        values = values / np.repeat(_sum_rows(np.abs(values), rows.starts), lengths)  # so that no square overflows
        return rows.items["index"], values / np.repeat(np.sqrt(_sum_rows(values**2, rows.starts)), lengths)

    @override
    def compute_paired_distances(self, left: Any, right: Any) -> Array:
        return np.asarray(((left - right) ** 2).sum(axis=1) / 2)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        return Cosine(self.space).get_tolerance(left_norm, right_norm)

    @override
    def compute_lower_bounds(self, products: Array, left_lengths: Array, right_lengths: Array) -> Array:
        return np.asarray(1 - products - RELATIVE_TOLERANCE)
