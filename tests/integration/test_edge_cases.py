"""Inputs on which other tools, and simpler kernels, are wrong or slow."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from support import datasets
from support.comparisons import assert_rows_equal
from support.forcing import force_low_memory, force_resources
from support.guarantees import assert_within_eps


def join_lists(left, right=None, dtype=np.float32, **options):
    """Join nested lists as arrays of `dtype`, and return the right rows and the distances as nested lists."""
    right_array = None if right is None else np.array(right, dtype)
    right_rows, distances = netjoin.join(np.array(left, dtype), right_array, **options).to_arrays()
    return right_rows.tolist(), distances.tolist()


@pytest.mark.parametrize("layout", [{}, {"shard_rows": 2}], ids=["one_shard", "tiny_shards"])
class TestHandComputedCases:
    def test_distances_are_not_squared(self, layout):
        assert join_lists([[0, 0]], [[3, 4]], **layout) == ([[0]], [[5.0]])

    def test_squares_outside_the_float32_range(self, layout):
        actual = join_lists([[0, 0]], [[3e20, 4e20], [1, 0]], k=2, **layout)
        assert actual == ([[1, 0]], [[1, pytest.approx(5e20, rel=1e-7)]])

    @pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e299])
    def test_squares_outside_the_float64_range(self, layout, scale):
        right_rows, distances = join_lists([[0, 0]], [[3 * scale, 4 * scale], [scale, 0]], np.float64, k=2, **layout)
        assert right_rows == [[1, 0]]
        np.testing.assert_allclose(distances, [[scale, 5 * scale]], rtol=1e-15)

    def test_cosine_distance_of_tiny_vectors(self, layout):
        actual = join_lists([[1e-30, 0]], [[-1e-30, 0], [2e-30, 0]], k=2, metric="cosine", **layout)
        assert actual == ([[1, 0]], [[0, 2]])

    def test_cosine_distance_of_parallel_vectors_is_zero(self, layout):
        assert join_lists([[1, 0]], [[49, 0], [1, 0]], k=2, metric="cosine", **layout) == ([[0, 1]], [[0, 0]])

    def test_zero_query_under_dot_ties_with_every_row(self, layout):
        assert join_lists([[0, 0]], [[5, 1], [-2, 0], [0, 9]], k=2, metric="dot", **layout) == ([[0, 1]], [[0, 0]])

    def test_duplicates_match_each_other_and_never_themselves(self, layout):
        right_rows, _ = join_lists([[1, 1], [1, 1], [5, 5], [1, 1]], k=2, **layout)
        assert right_rows == [[1, 3], [0, 3], [0, 1], [0, 1]]

    def test_k_above_the_row_count_adds_no_padding(self, layout):
        result = netjoin.join(np.zeros((1, 2)), np.eye(2), k=5, **layout)
        assert result.to_arrow()["right_row"].to_pylist() == [0, 1]

    @pytest.mark.parametrize("dtype", [np.float16, np.int16])
    def test_narrow_dtypes_do_not_overflow(self, layout, dtype):
        assert join_lists([[0, 0]], [[600, 800], [300, 400]], dtype, k=2, **layout) == ([[1, 0]], [[500, 1000]])

    def test_int8_differences_do_not_overflow(self, layout):
        assert join_lists([[-128, 0]], [[127, 0], [-125, 4]], np.int8, k=2, **layout) == ([[1, 0]], [[5, 255]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_distance_to_a_duplicate_is_exactly_zero(metric):
    rows = datasets.create_rows(datasets.generate_heavy_tails, 300, 50)
    right_rows, distances = netjoin.join(rows, rows.copy(), metric=metric, shard_rows=64).to_arrays()
    np.testing.assert_array_equal(right_rows[:, 0], np.arange(300))
    np.testing.assert_array_equal(distances, 0)


def test_k_of_all_other_rows_repeats_no_pair():
    rows = datasets.create_rows(datasets.generate_gaussian, 100, 24)
    assert_within_eps(netjoin.join(rows, k=99), rows, None, 99)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_distances_do_not_depend_on_the_stored_dtype(metric):
    rows = np.random.default_rng(0).integers(1, 256, size=(200, 37))

    def compute_distances(extra_value):
        # One distant row with a fractional value keeps all of `left` in a wider dtype.
        left = np.vstack([rows, np.full(37, extra_value)])
        return netjoin.join(left, rows, k=3, metric=metric).to_arrays().distances[:-1]

    expected = compute_distances(1)
    np.testing.assert_array_equal(compute_distances(0.5), expected)
    np.testing.assert_array_equal(compute_distances(0.1), expected)


@pytest.mark.parametrize(
    ("generator", "max_distances_per_row"),
    [
        (datasets.generate_gaussian, 200),
        (datasets.generate_blobs, 120),
        (datasets.generate_decimal_grid, 200),
        (datasets.generate_distant_clusters, 200),
        (datasets.generate_dominant_column, 200),
        (datasets.generate_sentinel_value, 200),
        (datasets.generate_outliers, 200),
        (datasets.generate_heavy_tails, 700),
        (datasets.generate_one_hot, 200),
        (datasets.generate_tiny_values, 200),
        (datasets.generate_huge_values, 200),
    ],
)
def test_scan_is_exact_and_reranks_few_candidates(generator, max_distances_per_row):
    rows = datasets.create_rows(generator, 20_000, 48)
    result = netjoin.join(rows, k=10, method="scan")
    extreme_rows = np.argsort(np.abs(rows).max(axis=1))[[0, 1, -5, -4, -3, -2, -1]]
    assert_within_eps(result, rows, None, 10, query_rows=np.append(extreme_rows, np.arange(60)))
    assert result.report["work"]["distances_measured"] < max_distances_per_row * len(rows)


def test_out_of_distribution_queries_are_exact_and_rerank_few_candidates():
    left = datasets.create_rows(datasets.generate_shifted_gaussian, 4000, 48)
    right = datasets.create_rows(datasets.generate_gaussian, 12_000, 48, seed=1)
    result = netjoin.join(left, right, k=10, method="scan")
    assert_within_eps(result, left, right, 10, query_rows=np.arange(100))
    assert result.report["work"]["distances_measured"] < 700 * len(left)


def test_duplicates_of_one_row_cost_linear_work():
    result = netjoin.join(np.ones((200_000, 8), np.float32), k=3)
    right_rows, distances = result.to_arrays()
    expected_rows = np.tile([0, 1, 2], (200_000, 1))
    expected_rows[:3] = [[1, 2, 3], [0, 2, 3], [0, 1, 3]]
    np.testing.assert_array_equal(right_rows, expected_rows)
    np.testing.assert_array_equal(distances, 0)
    assert result.report["work"]["distances_scored"] < 1000


@pytest.mark.parametrize(("left_count", "right_count"), [(0, 5), (5, 0), (0, 0), (1, None)])
def test_join_without_candidates_is_empty(left_count, right_count):
    right = None if right_count is None else np.ones((right_count, 3))
    result = netjoin.join(np.ones((left_count, 3)), right, k=2)
    assert len(result.to_arrow()) == 0
    assert result.report["rows"]["unmatched"] == left_count


@pytest.mark.parametrize("override_resources", [force_resources, force_low_memory])
def test_carried_columns_match_their_input_rows(override_resources):
    def create_table(row_count, seed):
        return pa.table(
            {
                "vector": datasets.create_rows(datasets.generate_gaussian, row_count, 4, seed).tolist(),
                "id": np.arange(row_count) + 2**53 + seed,
                "row number": [f"{seed}-{row}" for row in range(row_count)],
                "tags": [None if row % 3 else [row] for row in range(row_count)],
                "category": pa.array(["a", "b"] * (row_count // 2)).dictionary_encode(),
            }
        )

    left, right = create_table(90, seed=1), create_table(120, seed=2)
    column_names = ["row number", "tags", "category"]
    with override_resources():
        output = netjoin.join(left, right, on="vector", k=3, columns=column_names, shard_rows=8).to_arrow()
    assert len(output) == 270
    for side, table in (("left", left), ("right", right)):
        for name in ["id", *column_names]:
            expected = table[name].take(output[f"{side}_row"])
            assert_rows_equal(output[f"{side}_{name}"].to_pylist(), expected.to_pylist())
