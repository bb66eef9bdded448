"""The shared assertions reject wrong results, and show the row with its expected and actual values."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from support import oracle
from support.comparisons import assert_at_most, assert_same_neighbours, assert_tables_equal
from support.guarantees import assert_within_eps, compute_recall

POINTS = np.array([[0.0], [1.0], [3.0], [7.0]])


def create_result(right_rows, distances):
    """Return the exact self-join of POINTS at k=2, with the neighbours of left row 2 replaced."""
    neighbours = oracle.find_nearest(POINTS, None, 2)
    neighbours[0][2] = right_rows
    neighbours[1][2] = distances
    return SimpleNamespace(to_arrays=lambda: neighbours)


def format_failure(right_rows, distances):
    return (
        "left row 2:\n"
        "  expected right rows [1, 0] at distances [2.0, 3.0]\n"
        f"  actual   right rows {right_rows} at distances {distances}"
    )


def test_exact_result_passes():
    result = create_result([1, 0], [2.0, 3.0])
    assert_within_eps(result, POINTS, None, 2)
    assert_same_neighbours(result.to_arrays(), oracle.find_nearest(POINTS, None, 2))
    assert compute_recall(result, POINTS, None, 2) == 1


@pytest.mark.parametrize(
    ("right_rows", "distances", "problem"),
    [
        ([1, 3], [2.0, 4.0], "too far"),
        ([1, -1], [2.0, np.inf], "missing"),
        ([1, 1], [2.0, 2.0], "repeated"),
        ([2, 1], [0.0, 2.0], "matches itself"),
        ([0, 1], [3.0, 2.0], "not sorted"),
        ([1, 0], [2.0, 3.000001], "distance is wrong"),
    ],
)
def test_wrong_neighbours_fail_with_row_expected_and_actual(right_rows, distances, problem):
    result = create_result(right_rows, distances)
    with pytest.raises(AssertionError, match=problem) as failure:
        assert_within_eps(result, POINTS, None, 2, query_rows=[2, 3])
    assert str(failure.value).endswith(format_failure(right_rows, distances))
    with pytest.raises(AssertionError, match="1 of 4 left rows") as failure:
        assert_same_neighbours(result.to_arrays(), oracle.find_nearest(POINTS, None, 2))
    assert str(failure.value).endswith(format_failure(right_rows, distances))


@pytest.mark.parametrize(("neighbour_count", "problem"), [(1, "missing"), (3, "more than k")])
def test_wrong_neighbour_count_fails(neighbour_count, problem):
    result = SimpleNamespace(to_arrays=lambda: oracle.find_nearest(POINTS, None, neighbour_count))
    with pytest.raises(AssertionError, match=problem):
        assert_within_eps(result, POINTS, None, 2)


def test_lost_neighbour_lowers_recall_and_passes_only_within_eps():
    result = create_result([1, 3], [2.0, 4.0])
    assert compute_recall(result, POINTS, None, 2) == 7 / 8
    assert_within_eps(result, POINTS, None, 2, eps=0.34)
    with pytest.raises(AssertionError, match=r"eps=0\.33"):
        assert_within_eps(result, POINTS, None, 2, eps=0.33)


@pytest.mark.parametrize("value", [3.0, np.nan])
def test_value_above_limit_fails_with_its_index(value):
    with pytest.raises(AssertionError, match=rf"at \(1,\): expected at most 2, got {value}"):
        assert_at_most([2.0, value], 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [([1, 3], r"row 1: expected \{'x': 2\}, got \{'x': 3\}"), ([1], r"row 1: expected \[\{'x': 2\}\], got \[\]")],
)
def test_unequal_tables_fail_with_the_first_different_row(values, message):
    with pytest.raises(AssertionError, match=message):
        assert_tables_equal(pa.table({"x": values}), pa.table({"x": [1, 2]}))
