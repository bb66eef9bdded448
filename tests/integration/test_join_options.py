"""`radius`, `by`, `where`, `filters`, `how` and `on_invalid`, alone and combined, against brute force."""

import datetime
import operator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from support import datasets, oracle
from support.comparisons import assert_at_most, assert_rows_equal, assert_tables_equal
from support.forcing import force_low_memory, force_resources

OPERATORS = {"!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
FIRST_ID = 2**53  # a conversion to float64 would round the ids above this
FILTER = [("flag", "==", 1)]


class JoinInput(NamedTuple):
    """One side of a join, and whether FILTER applies to it."""

    vectors: np.ndarray
    table: pa.Table
    is_filtered: bool = False

    @property
    def selected_mask(self):
        return self.table["flag"].to_numpy() == 1 if self.is_filtered else np.ones(len(self.table), bool)

    @property
    def usable_mask(self):
        return self.selected_mask & ~np.isnan(self.vectors[:, 0])

    @property
    def has_only_invalid_rows(self):
        return self.selected_mask.any() and not self.usable_mask.any()


def generate_input(row_count, dimensions, seed, has_invalid_rows):
    """Return vectors of small integers, so that distances are exact and ties and duplicates are common."""
    rng = np.random.default_rng(seed)

    def sample_column(choices, arrow_type):
        return pa.array([choices[index] for index in rng.integers(len(choices), size=row_count)], arrow_type)

    vectors = rng.integers(0, 5, size=(row_count, dimensions)).astype(float)
    vectors[rng.random(row_count) < (0.1 if has_invalid_rows else 0)] = np.nan
    columns = {
        "vector": pa.array(vectors.tolist(), pa.list_(pa.float64())),
        "id": np.arange(row_count) + FIRST_ID,
        "large_group": sample_column(["a"] * 8 + ["b", "", None], pa.string()),
        "small_group": rng.integers(row_count // 3 + 1, size=row_count),
        "time": sample_column([-2.5, -0.0, 0.0, 1.0, 7.0, None], pa.float64()),
        "name": sample_column(["ant", "bee", "Bee", "é", None], pa.string()),
        "flag": sample_column([0, 1, 1], pa.int8()),
    }
    return JoinInput(vectors, pa.table(columns))


def compare_columns(left_column, right_column, comparison):
    """Return the bool matrix of `comparison` over all pairs. A null on either side gives False."""
    right_values = right_column.to_pylist()
    return np.array(
        [
            [
                None not in (left_value, right_value) and comparison(left_value, right_value)
                for right_value in right_values
            ]
            for left_value in left_column.to_pylist()
        ]
    )


def find_eligible_pairs(left, right, is_self_join, by, where):
    """Return the bool matrix of pairs whose rows are usable and satisfy the predicates."""
    is_eligible = left.usable_mask[:, None] & right.usable_mask
    if is_self_join:
        np.fill_diagonal(is_eligible, False)
    for name in by:
        is_eligible &= compare_columns(left.table[name], right.table[name], operator.eq)
    for left_name, symbol, right_name in map(str.split, where):
        is_eligible &= compare_columns(left.table[left_name], right.table[right_name], OPERATORS[symbol])
    return is_eligible


def find_mutual_pairs(distance_matrix, is_eligible, k, radius):
    """Return the pairs that the join finds in both directions, ranked among themselves."""
    reverse_pairs = {pair[:2] for pair in oracle.find_pairs(distance_matrix.T, is_eligible.T, k, radius)}
    is_mutual = np.zeros_like(is_eligible)
    for left_row, right_row, _, _ in oracle.find_pairs(distance_matrix, is_eligible, k, radius):
        is_mutual[left_row, right_row] = (right_row, left_row) in reverse_pairs
    return oracle.find_pairs(distance_matrix, is_mutual, None, None)


def compute_expected_output(left, right, is_eligible, k, radius, how):
    """Return the output rows as tuples, and the number of usable left rows without a match."""
    if k is None and radius is None:
        k = 1
    distance_matrix = oracle.compute_distance_matrix(left.vectors, right.vectors)
    search = find_mutual_pairs if how == "mutual" else oracle.find_pairs
    matches = search(distance_matrix, is_eligible, k, radius)
    matched_rows = {match[0] for match in matches}
    unmatched_rows = set(np.flatnonzero(left.usable_mask).tolist()) - matched_rows
    if how in ("semi", "anti"):
        output_rows = [(row, FIRST_ID + row) for row in (matched_rows if how == "semi" else unmatched_rows)]
    else:
        output_rows = [(*match, FIRST_ID + match[0], FIRST_ID + match[1]) for match in matches]
        if how == "left":
            output_rows += [(row, None, None, None, FIRST_ID + row, None) for row in unmatched_rows]
    return sorted(output_rows, key=operator.itemgetter(0)), len(unmatched_rows)


@settings(max_examples=250)
@given(
    left_count=st.sampled_from([1, 7, 90]),
    right_count=st.sampled_from([None, None, 1, 9, 110]),
    dimensions=st.sampled_from([1, 3, 9]),
    seed=st.integers(0, 999),
    has_invalid_rows=st.booleans(),
    k=st.sampled_from([None, None, 1, 4]),
    radius=st.sampled_from([None, 0, 2, 5]),
    by=st.sampled_from([[], [], ["large_group"], ["small_group"], ["large_group", "flag"]]),
    where=st.sampled_from(
        [[], [], ["name != name"], ["time > time"], ["name <= large_group"], ["flag < small_group", "time >= time"]]
    ),
    filtered_sides=st.sampled_from([[], [], ["left"], ["right"], ["left", "right"]]),
    how=st.sampled_from(["inner", "left", "semi", "anti", "mutual"]),
    shard_rows=st.sampled_from([None, 25, 70]),
    method=st.sampled_from(["auto", "scan"]),
    override_resources=st.sampled_from([force_resources, force_resources, force_resources, force_low_memory]),
)
def test_any_combination_of_options_matches_brute_force(
    left_count,
    right_count,
    dimensions,
    seed,
    has_invalid_rows,
    k,
    radius,
    by,
    where,
    filtered_sides,
    how,
    shard_rows,
    method,
    override_resources,
):
    is_self_join = right_count is None
    left = generate_input(left_count, dimensions, seed, has_invalid_rows)
    right = left if is_self_join else generate_input(right_count, dimensions, seed + 1, has_invalid_rows)
    left = left._replace(is_filtered="left" in filtered_sides)
    right = right._replace(is_filtered="right" in filtered_sides)
    expects_error = left.has_only_invalid_rows or right.has_only_invalid_rows
    expectation = pytest.raises(netjoin.NetjoinError, match="Every row") if expects_error else nullcontext()
    with override_resources(), expectation:
        result = netjoin.join(
            left.table,
            None if is_self_join else right.table,
            k=k,
            radius=radius,
            by=by,
            where=where,
            how=how,
            on_invalid="skip",
            filters=dict.fromkeys(filtered_sides, FILTER),
            shard_rows=shard_rows,
            method=method,
        )
    if expects_error:
        return
    is_eligible = find_eligible_pairs(left, right, is_self_join, by, where)
    expected_rows, unmatched_count = compute_expected_output(left, right, is_eligible, k, radius, how)
    assert_rows_equal([tuple(row.values()) for row in result.to_arrow().to_pylist()], expected_rows)
    assert result.report["rows"]["unmatched"] == unmatched_count
    if how in ("inner", "left"):
        assert netjoin.audit(result, 30)["passed"]


@settings(max_examples=40)
@given(
    generator=st.sampled_from(datasets.GENERATORS),
    metric=st.sampled_from(["euclidean", "cosine", "dot"]),
    seed=st.integers(0, 99),
    is_self_join=st.booleans(),
)
def test_radius_equal_to_a_reported_distance_finds_its_pair(generator, metric, seed, is_self_join):
    left = datasets.create_rows(generator, 80, 20, seed)
    right = None if is_self_join else datasets.create_rows(generator, 90, 20, seed + 1)
    all_pairs = netjoin.join(left, right, k=90, metric=metric).to_arrow()
    radius = all_pairs["distance"][seed].as_py()
    actual = netjoin.join(left, right, radius=radius, metric=metric, shard_rows=30).to_arrow()
    assert_tables_equal(actual, all_pairs.filter(all_pairs["distance"].to_numpy() <= radius))


@pytest.mark.parametrize("k", [None, 6])
def test_eps_with_radius_finds_inner_matches_and_none_beyond(k):
    radius = 1.5
    eps = 0.5
    rows = datasets.create_rows(datasets.generate_gaussian, 1500, 6)
    right_rows, distances = netjoin.join(rows, radius=radius, k=k, eps=eps, shard_rows=200).to_arrays()
    _, true_distances = oracle.find_nearest(rows, None, distances.shape[1])
    is_match = right_rows >= 0
    assert distances[is_match].max() <= radius
    is_required = true_distances <= radius / (1 + eps)
    max_ratio = 1 if k is None else 1 + eps
    assert_at_most(distances, np.where(is_required, true_distances * max_ratio * (1 + 1e-12), np.inf))
    assert is_match.sum() < (true_distances <= radius).sum(), "eps pruned nothing, so the join was exact"


@pytest.mark.parametrize(("radius", "expected_count"), [(5, 1), (4.99, 0)])
def test_radius_is_inclusive(radius, expected_count):
    assert len(netjoin.join(np.array([[0, 0]]), np.array([[3, 4]]), radius=radius)) == expected_count


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_radius_zero_finds_exactly_the_duplicates(metric):
    rows = datasets.create_rows(datasets.generate_heavy_tails, 300, 30)
    output = netjoin.join(rows, rows.copy(), radius=0, metric=metric, shard_rows=50).to_arrow()
    assert output["left_row"].to_pylist() == output["right_row"].to_pylist() == list(range(300))


@pytest.mark.parametrize("guarantee", [{}, {"eps": 0.5}, {"recall": 0.9}])
def test_predicate_applies_before_ranking(guarantee):
    coordinates = np.arange(10_000.0)
    labels = coordinates >= 4000
    table = pa.table({"x": coordinates, "label": labels})
    right_rows, distances = netjoin.join(table, on="x", where="label != label", **guarantee).to_arrays()
    np.testing.assert_array_equal(right_rows[:, 0] >= 4000, ~labels)
    assert distances[0, 0] <= 4000 * (1 + guarantee.get("eps", 0))


@pytest.mark.parametrize("group_count", [3, 40, 20_000])
def test_work_is_proportional_to_the_group_size(group_count):
    row_count = 40_000
    rows = datasets.create_rows(datasets.generate_gaussian, row_count, 16)
    group_ids = np.random.default_rng(1).integers(group_count, size=row_count)
    result = netjoin.join(pa.table({"vector": rows.tolist(), "group": group_ids.astype(str)}), k=3, by="group")
    group_rows = np.flatnonzero(group_ids == group_ids[0])
    query_indices = np.arange(min(50, len(group_rows)))
    neighbour_indices, _ = oracle.find_nearest(rows[group_rows], None, 3, query_rows=query_indices)
    actual_rows = result.to_arrays().rows[group_rows[query_indices], : neighbour_indices.shape[1]]
    np.testing.assert_array_equal(actual_rows, group_rows[neighbour_indices])
    assert result.report["work"]["distances_scored"] < row_count * (1.3 * row_count / group_count + 150)


def test_group_columns_can_differ_in_name_and_type():
    left = pa.table({"x": [0.0], "g": pa.array([7], pa.uint8())})
    right = pa.table({"y": [1.0, 7.0], "h": [8.0, 7.0]})
    assert netjoin.join(left, right, on="x", right_on="y", by="g", right_by="h").to_arrays().distances.tolist() == [[7]]


def test_skipped_rows_are_listed_and_others_keep_their_row_numbers(tmp_path):
    vectors = [[1.0, 0], None, [np.nan, 1], [0.0, 0], [1.0], [1.0, None], [np.inf, 1], [2.0, 0.1]]
    netjoin.join(pa.table({"vector": vectors}), metric="cosine", on_invalid="skip", how="left", out=tmp_path / "out")
    result = netjoin.open(tmp_path / "out")
    assert result.to_arrow().select(["left_row", "right_row"]).to_pydict() == {"left_row": [0, 7], "right_row": [7, 0]}
    assert result.rejects["row"].to_pylist() == [1, 2, 3, 4, 5, 6]
    stored_rejects = pq.read_table(tmp_path / "_out.rejects.parquet")
    assert stored_rejects["reason"].to_pylist() == result.rejects["reason"].to_pylist()


def test_invalid_row_that_is_filtered_out_does_not_raise():
    table = pa.table({"vector": [[1.0], None, [np.nan], [2.0]], "ok": [True, False, False, True]})
    assert len(netjoin.join(table, filters={"left": [("ok", "==", True)], "right": ["ok == true"]})) == 2


def test_large_ids_stay_exact_in_pandas_after_a_left_join(tmp_path):
    left = pa.table({"x": [0.0, 100.0]})
    right = pa.table({"x": [1.0], "id": [FIRST_ID + 1]})
    result = netjoin.join(left, right, on="x", radius=2, how="left", out=tmp_path / "out")
    for dataframe in (result.to_pandas(), pd.read_parquet(tmp_path / "out")):
        assert dataframe["right_id"].tolist() == [FIRST_ID + 1, pd.NA]


@pytest.mark.parametrize("radius", [3e-9, "3ns", np.timedelta64(3, "ns")])
def test_timestamps_are_exact_to_the_nanosecond(radius):
    nanoseconds = 1_700_000_000_999_999_998 + np.array([0, 3, 7, 86_400 * 10**9])
    output = netjoin.join(pa.table({"t": pa.array(nanoseconds, pa.timestamp("ns"))}), on="t", radius=radius).to_arrow()
    assert output["left_row"].to_pylist() == [0, 1]
    assert output["distance"].to_pylist() == [3e-9, 3e-9]


def test_asof_join_finds_the_previous_event_of_each_user():
    rng = np.random.default_rng(0)
    milliseconds = rng.integers(-(10**12), 10**12, size=6000)
    user_ids = rng.integers(3, size=6000)
    table = pa.table({"t": pa.array(milliseconds, pa.timestamp("ms")), "user": user_ids})
    radius = datetime.timedelta(days=10)
    result = netjoin.join(table, on="t", by="user", where="t > t", radius=radius, k=1)

    differences = milliseconds[:, None] - milliseconds
    is_eligible = (user_ids[:, None] == user_ids) & (differences > 0)
    expected_seconds = np.where(is_eligible, differences, np.inf).min(axis=1) / 1e3
    expected_seconds[expected_seconds > radius.total_seconds()] = np.inf
    np.testing.assert_allclose(result.to_arrays().distances[:, 0], expected_seconds, rtol=1e-15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "0 or more"),
        ({"radius": "near"}, "`radius`"),
        ({"how": "outer"}, "mutual"),
        ({"where": "flag == flag"}, "`by`"),
        ({"where": "flag < 3"}, "no column '3'"),
        ({"by": "absent_column"}, "absent_column"),
        ({"by": "large_group", "right_by": "flag"}, "cannot compare"),
        ({"right_by": "large_group"}, "as many"),
        ({"on_invalid": "drop"}, "skip"),
        ({"threshold": 0.5}, "`radius`"),
        ({"filters": FILTER}, "left"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    table = generate_input(row_count=5, dimensions=2, seed=0, has_invalid_rows=False).table
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(table, **options)
