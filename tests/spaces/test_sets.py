"""Jaccard, sparse cosine and sparse dot, against SciPy and a plain loop."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import netjoin
import netjoin.metrics
from support import oracle
from support.comparisons import assert_at_most, assert_tables_equal
from support.forcing import force_low_memory


def generate_counts(row_count, seed, term_count=40, min_count=1):
    """Return small integers on a few frequent and many rare terms, giving duplicates, ties and disjoint rows."""
    rng = np.random.default_rng(seed)
    is_present = rng.random((row_count, term_count)) < 0.6 / np.arange(1, term_count + 1)
    return is_present * rng.integers(min_count, 3, (row_count, term_count)).astype(float)


def to_table(matrix, metric):
    rows = sparse.csr_array(matrix)
    indices, values = (pa.ListArray.from_arrays(rows.indptr, item) for item in (rows.indices, rows.data))
    column = indices if metric == "jaccard" else pa.StructArray.from_arrays([indices, values], ["indices", "values"])
    row_ids = np.arange(len(matrix))
    return pa.table({"terms": column, "big": row_ids % 2, "tiny": row_ids % 31, "time": row_ids * 7 % 11})


def get_pairs(result):
    return list(zip(*result.to_arrow().select(["left_row", "right_row", "rank", "distance"]).to_pydict().values()))  # noqa: B905


CASES = [
    {"k": 1},
    {"k": 7, "shard_rows": 40},
    {"k": 500},
    {"k": 3, "radius": 0.5, "shard_rows": 40},
    {"radius": 0.5, "shard_rows": 40},
    {"radius": 1.0},
    {"radius": 0.0},
    {"k": 4, "by": "big", "where": "time > time", "shard_rows": 40},
    {"k": 2, "by": "tiny"},
    {"k": 5, "shard_rows": 50, "low_memory": True},
]


@pytest.mark.parametrize("self_join", [False, True])
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(("metric", "method"), [("jaccard", "auto"), ("jaccard", "minhash"), ("dot", "auto")])
def test_pairs_match_brute_force(metric, method, case, self_join):
    left = generate_counts(130, 0, min_count=-2)
    right = left if self_join else generate_counts(150, 1, min_count=-2)
    options = dict(case)
    table = cdist(left != 0, right != 0, "jaccard") if metric == "jaccard" else -left @ right.T
    if metric == "jaccard":
        table[~left.any(axis=1)] = 1  # SciPy puts two empty sets at 0
    left_rows, right_rows = np.ogrid[: len(left), : len(right)]
    eligible = (left_rows != right_rows) | (not self_join)
    if "by" in case:
        eligible &= (left_rows - right_rows) % {"big": 2, "tiny": 31}[case["by"]] == 0
    if "where" in case:
        eligible &= left_rows * 7 % 11 > right_rows * 7 % 11
    sides = to_table(left, metric), None if self_join else to_table(right, metric)
    with force_low_memory() if options.pop("low_memory", False) else nullcontext():
        result = netjoin.join(*sides, metric=metric, method=method, **options)
    assert get_pairs(result) == oracle.find_pairs(table, eligible, case.get("k"), case.get("radius"))


def generate_weights(row_count, seed):
    rng = np.random.default_rng(seed)
    matrix = (
        generate_counts(row_count, seed, 300)
        * rng.normal(1, 1, (row_count, 300))
        * 10.0 ** rng.integers(-100, 100, (row_count, 1))
    )
    return matrix[matrix.any(axis=1)]


@pytest.mark.parametrize("options", [{}, {"shard_rows": 150}, {"eps": 0.2, "shard_rows": 150}])
def test_sparse_cosine_matches_scipy(options):
    left, right = generate_weights(300, 2), generate_weights(900, 3)
    result = netjoin.join(sparse.csr_array(left), sparse.csc_matrix(right), metric="cosine", k=6, **options)
    rows, distances = result.to_arrays()
    table = cdist(left, right, "cosine")
    np.testing.assert_allclose(distances, np.take_along_axis(table, rows, axis=1), atol=1e-14)
    assert_at_most(distances, np.sort(table)[:, :6] * (1 + options.get("eps", 0)) + 1e-14)
    assert result.report["plan"]["method"] == "postings"
    assert result.report["work"]["distances_measured"] < table.size / 5


@pytest.mark.parametrize("options", [{"k": 4}, {"radius": 0.25}])
@pytest.mark.parametrize("min_count", [-1, 1])
def test_early_termination_has_no_false_negatives(min_count, options):
    right = (
        generate_counts(6000, 6, 200, min_count)
        + np.random.default_rng(0).random((6000, 1)) * (np.arange(200) == 0) / 3
    )
    left = right[:60]
    table = cdist(right[:60], right, "cosine")
    result = netjoin.join(*map(sparse.csr_array, (left, right)), metric="cosine", shard_rows=3000, **options)
    expected = np.sort(table)[:, : options.get("k")].ravel()
    np.testing.assert_allclose(
        result.to_arrow()["distance"], expected[expected <= options.get("radius", 2)], atol=1e-14
    )
    assert result.report["work"]["distances_scored"] < 0.9 * (left != 0).sum(axis=0) @ (right != 0).sum(axis=0)


@pytest.mark.parametrize("metric", ["jaccard", "cosine"])
def test_every_method_gives_the_same_pairs(metric):
    matrix = generate_counts(200, 4)
    data = sparse.csr_array(matrix[matrix.any(axis=1)])
    expected = netjoin.join(data, metric=metric, k=3).to_arrow()
    assert_tables_equal(netjoin.join(data, metric=metric, k=3, method="scan", shard_rows=60).to_arrow(), expected)


def test_rows_that_share_no_term_rank_between_parallel_and_antiparallel_rows():
    right = sparse.csr_array([[-3.0, 0, 0], [0, 0.1, 0.7], [49, 0, 0], [0, 5, 0]])
    rows, distances = netjoin.join(np.array([[1, 0, 0]]), right, metric="cosine", k=4).to_arrays()
    assert (rows.tolist(), distances.tolist()) == ([[2, 1, 3, 0]], [[0, 1, 1, 2]])


def test_a_huge_vocabulary_is_never_made_dense(tmp_path):
    rows = [{"type": 0, "size": 2**30, "indices": [row // 2, 2**29 + row], "values": [3.0, 4.0]} for row in range(6)]
    pq.write_table(pa.table({"features": rows}), tmp_path / "in.parquet")
    result = netjoin.join(tmp_path / "in.parquet", metric="dot", out=tmp_path / "out")
    assert get_pairs(result) == [(row, row ^ 1, 1, -9) for row in range(6)]
    assert netjoin.audit(tmp_path / "out")["passed"]


def test_sets_of_words_are_deduplicated():
    data = [["a", "b", "c"], [], ["c", "b", "a", "d", "a"], ["x"], []]
    assert netjoin.dedup(data, radius=0.25, metric="jaccard").to_arrow()["group"].to_pylist() == [0, 1, 0, 3, 4]


def test_empty_sets_are_at_distance_one_from_those_of_an_index(tmp_path):
    index = netjoin.Index.build([[], [1]], tmp_path, metric="jaccard")
    index.add([[], [2]])
    assert netjoin.join([[], [1]], index, k=4).to_arrays().distances.tolist() == [[1, 1, 1, 1], [0, 1, 1, 1]]


def test_side_of_empty_sets_joins_sets_of_any_type():
    assert get_pairs(netjoin.join([[]], [["a"], []], metric="jaccard", k=2)) == [(0, 0, 1, 1), (0, 1, 2, 1)]
    assert get_pairs(netjoin.join([], [["a"]], metric="jaccard")) == []


@pytest.mark.parametrize("options", [{"k": 2}, {"radius": 0.6}])
def test_minhash_alone_reaches_the_recall_where_all_terms_are_common(options):
    rng = np.random.default_rng(5)
    sets = np.tile(rng.integers(600, size=(3000, 24)), (3, 1))
    sets = np.where(rng.random(sets.shape) < 0.1, rng.integers(600, size=sets.shape), sets)
    exact = netjoin.join(sets, metric="jaccard", **options)
    result = netjoin.join(sets, metric="jaccard", method="minhash", recall=0.9, **options)
    expected, actual = ({pair[:2] for pair in get_pairs(item)} for item in (exact, result))
    assert len(expected & actual) / len(expected) >= 0.9
    assert result.report["promise"]["check"]["recall"] < 1  # before the strata that hold the misses are repaired
    assert result.report["work"]["distances_scored"] < exact.report["work"]["distances_scored"] / 2


@pytest.mark.parametrize(
    ("left", "right", "options", "message"),
    [
        (sparse.csr_array([[1, 0], [0, 0]]), None, {"metric": "cosine"}, "row 1: all zeros"),
        (sparse.csr_array([[1, 0], [0, np.nan]]), None, {"metric": "dot"}, "row 1: NaN .* index 1"),
        (sparse.eye_array(2), sparse.eye_array(3), {"metric": "dot"}, "2 dimensions.*have 3"),
        (sparse.eye_array(2), None, {"metric": "cosine", "method": "minhash"}, "cannot search under sparse cosine"),
        ([[1]], [["a"]], {"metric": "jaccard"}, "sets of integers.*sets of strings"),
        ([[0.5]], None, {"metric": "jaccard"}, "not lists of integers"),
        (["a b"], None, {"metric": "jaccard"}, "split it into lists"),
        (np.eye(3, dtype=int), None, {"metric": "jaccard"}, "only 0 and 1.*bool"),
        ([[1]], None, {"metric": "jaccard", "method": "minhash(tables=0)"}, "1 to 256"),
    ],
)
def test_invalid_inputs_raise(left, right, options, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(left, right, **options)


def test_a_result_of_version_0_3_is_audited_with_empty_sets_at_distance_zero():
    result = netjoin.join([[], [], [1]], metric=netjoin.metrics.Jaccard(empty_sets_match=True))
    assert not netjoin.audit(result)["passed"]
    del result.report["options"]["empty_set_distance"]
    assert netjoin.audit(result)["passed"]
