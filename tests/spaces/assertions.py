"""Compare a join's result with a matrix of expected distances."""

import numpy as np

from support import oracle


def assert_matches_brute_force(result, distance_matrix, k=None, radius=None, self_join=False):
    """Assert equal rows and ranks, and distances that are equal up to rounding."""
    is_eligible = ~np.eye(*distance_matrix.shape, dtype=bool) if self_join else np.ones(distance_matrix.shape, bool)
    expected = np.array(oracle.find_pairs(distance_matrix, is_eligible, k, radius))
    table = result.to_arrow()
    actual = np.column_stack([table[name] for name in ("left_row", "right_row", "rank", "distance")])
    np.testing.assert_array_equal(actual[:, :3], expected[:, :3])
    np.testing.assert_allclose(actual[:, 3], expected[:, 3], rtol=1e-9, atol=1e-15)
