"""Check the accuracy guarantee of a k-NN join against the oracle. Neighbours that tie up to rounding can swap.

`right` is None for a self-join. `query_rows` selects the left rows to check, and defaults to all of them.
"""

import numpy as np

from support import oracle
from support.comparisons import assert_neighbours_valid


class _Comparison:
    """A result's neighbours beside the oracle's. Construction asserts what holds under every guarantee.

    Attributes, each of shape (query_count, k):
        true_distances: the oracle's distances to the right rows that the result lists.
        expected_distances: the oracle's k smallest distances.
        tolerances: how far rounding can move either.
    """

    def __init__(self, result, left, right, k, metric, query_rows):
        points = left if right is None else right
        self._k = min(k, len(points) - (right is None))
        self._query_rows = np.arange(len(left)) if query_rows is None else np.asarray(query_rows)
        self._actual = [matrix[self._query_rows] for matrix in result.to_arrays()]
        self._distance_matrix = oracle.compute_query_distances(left, right, metric, self._query_rows)
        self._assert_well_formed(is_self_join=right is None)

        right_rows, distances = (matrix[:, : self._k] for matrix in self._actual)
        self.true_distances = np.take_along_axis(self._distance_matrix, right_rows, axis=1)
        self.expected_distances = np.sort(self._distance_matrix, axis=1)[:, : self._k]
        self.tolerances = 1e-13 * np.abs(self.true_distances)
        if metric == "cosine":  # normalisation adds an absolute error to the chord, whose square is the distance
            self.tolerances += 1e-15 * np.sqrt(self.true_distances) + 1e-30
        if metric == "dot":  # terms can cancel, so the error scales with their magnitudes and not with their sum
            terms = left[self._query_rows].astype(float)[:, None] * points[right_rows].astype(float)
            self.tolerances += 1e-14 * np.abs(terms).sum(axis=2)
        self.assert_valid(np.abs(distances - self.true_distances) <= self.tolerances, "A reported distance is wrong")

    def assert_valid(self, is_valid, problem):
        assert_neighbours_valid(is_valid, problem, self._actual, self._find_expected, self._query_rows)

    def _find_expected(self, query_index):
        distances = self._distance_matrix[query_index]
        right_rows = np.argsort(distances, kind="stable")[: self._k]
        return right_rows, distances[right_rows]

    def _assert_well_formed(self, is_self_join):
        """Assert that each query has k distinct neighbours, sorted by (distance, right_row), and then only padding."""
        padded_rows = self._actual[0]
        right_rows, distances = (matrix[:, : self._k] for matrix in self._actual)
        self.assert_valid((right_rows >= 0).sum(axis=1, keepdims=True) == self._k, "A neighbour is missing")
        self.assert_valid(padded_rows[:, self._k :] == -1, "There are more than k neighbours")
        self.assert_valid(np.diff(np.sort(right_rows)) > 0, "A neighbour is repeated")
        if is_self_join:
            self.assert_valid(right_rows != self._query_rows[:, None], "A row matches itself")
        increments = np.diff(distances)
        is_sorted = (increments > 0) | ((increments == 0) & (np.diff(right_rows) > 0))
        self.assert_valid(is_sorted, "Neighbours are not sorted by (distance, right_row)")


def assert_within_eps(result, left, right, k, metric="euclidean", eps=0.0, query_rows=None):
    """Assert that the distance at each rank is at most (1 + eps) times the true one. eps=0 asserts an exact join."""
    comparison = _Comparison(result, left, right, k, metric, query_rows)
    max_distances = comparison.expected_distances * (1 + eps) + 2 * comparison.tolerances
    comparison.assert_valid(comparison.true_distances <= max_distances, f"A neighbour is too far for {eps=}")


def compute_recall(result, left, right, k, metric="euclidean", query_rows=None):
    """Return the fraction of the result's neighbours that are no farther than the true k-th neighbour."""
    comparison = _Comparison(result, left, right, k, metric, query_rows)
    return (comparison.true_distances <= comparison.expected_distances[:, -1:] + comparison.tolerances).mean()
