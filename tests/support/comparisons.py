"""Assertions whose failures show the row, and the expected and actual values."""

import numpy as np

MAX_REPORTED_FAILURES = 5  # enough to show a pattern without flooding the log


def assert_at_most(actual, limits):
    """Assert that `actual <= limits` elementwise, with broadcasting. NaN fails."""
    actual, limits = np.broadcast_arrays(actual, limits)
    failures = [tuple(index) for index in np.argwhere(~(actual <= limits)).tolist()]
    details = [
        f"at {index}: expected at most {limits[index]}, got {actual[index]}"
        for index in failures[:MAX_REPORTED_FAILURES]
    ]
    assert not failures, f"{len(failures)} of {actual.size} values exceed their limit; " + "; ".join(details)


def assert_rows_equal(actual, expected):
    """Assert that two lists of rows are equal, in order."""
    for row, (actual_row, expected_row) in enumerate(zip(actual, expected, strict=False)):
        assert actual_row == expected_row, f"row {row}: expected {expected_row}, got {actual_row}"
    common_count = min(len(actual), len(expected))
    assert len(actual) == len(expected), (
        f"expected {len(expected)} rows, got {len(actual)}; row {common_count}: "
        f"expected {expected[common_count : common_count + 1]}, got {actual[common_count : common_count + 1]}"
    )


def assert_tables_equal(actual, expected):
    """Assert that two Arrow tables have equal schemas and equal rows, in order."""
    assert actual.schema == expected.schema, f"expected the schema\n{expected.schema}\ngot\n{actual.schema}"
    assert_rows_equal(actual.to_pylist(), expected.to_pylist())


def assert_neighbours_valid(is_valid, problem, actual, get_expected, query_rows):
    """Fail with `problem` unless all of `is_valid` holds, and list the neighbours of the queries where it does not.

    `is_valid` and both matrices of `actual`, (right_rows, distances), have one row for each of `query_rows`.
    `get_expected(query_index)` returns one query's expected right rows and distances.
    """
    failed_indices = np.flatnonzero(~is_valid.all(axis=1))
    if not len(failed_indices):
        return
    lines = [f"{problem} in {len(failed_indices)} of {len(query_rows)} left rows"]
    for query_index in failed_indices[:MAX_REPORTED_FAILURES]:
        expected_rows, expected_distances = get_expected(query_index)
        actual_rows, actual_distances = (matrix[query_index] for matrix in actual)
        lines += [
            f"left row {query_rows[query_index]}:",
            f"  expected right rows {expected_rows.tolist()} at distances {expected_distances.tolist()}",
            f"  actual   right rows {actual_rows.tolist()} at distances {actual_distances.tolist()}",
        ]
    raise AssertionError("\n".join(lines))


def assert_same_neighbours(actual, expected):
    """Assert that two (right_rows, distances) pairs of matrices are identical. Use it where the arithmetic is exact."""
    actual_rows, actual_distances = actual
    expected_rows, expected_distances = expected
    assert actual_rows.shape == expected_rows.shape, f"expected shape {expected_rows.shape}, got {actual_rows.shape}"
    assert_neighbours_valid(
        (actual_rows == expected_rows) & (actual_distances == expected_distances),
        "Neighbours differ",
        actual,
        lambda query_index: (expected_rows[query_index], expected_distances[query_index]),
        range(len(expected_rows)),
    )
