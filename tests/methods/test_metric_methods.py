"""vptree, covertree and navnet meet every guarantee, under every true metric."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from support import datasets, guarantees, oracle
from support.forcing import force_low_memory

METHODS = ["vptree", "vptree(strategy=priority, leaf_rows=2)", "vptree(strategy=defeatist)", "covertree", "navnet"]
METRICS = [
    "euclidean", "cosine", "manhattan", "haversine", "levenshtein", "hamming", "jaccard", "ulam", "earthmover",
    "poincare",
]  # fmt: skip


def list_pairs(result):
    """Return the result as (left_row, right_row, rank, distance) tuples."""
    columns = result.to_arrow().select(["left_row", "right_row", "rank", "distance"]).to_pydict()
    return list(zip(*columns.values(), strict=True))


def generate_rows(metric, row_count):
    rng = np.random.default_rng(row_count)
    lengths = rng.integers(1, 8, size=row_count)
    match metric:
        case "haversine":
            return rng.integers([-18, -36], [19, 37], size=(row_count, 2)) * 5.0
        case "levenshtein":
            return ["".join(rng.choice(list("abé"), length)) for length in lengths]
        case "jaccard":
            return pa.table({"set": [rng.integers(12, size=length).tolist() for length in lengths]})
        case "ulam":
            return rng.random((row_count, 7)).argsort(axis=1)
        case "poincare":
            return np.tanh(datasets.create_rows(datasets.generate_gaussian, row_count, 2, seed=row_count)) * 0.7
        case _:
            return datasets.generate_decimal_grid(rng, row_count, 4).astype(np.float32)


@pytest.mark.parametrize("metric", METRICS)
def test_knn_and_range_joins_match_all_pairs(metric):
    left, right = generate_rows(metric, 60), generate_rows(metric, 400)
    all_pairs = list_pairs(netjoin.join(left, right, metric=metric, k=400, method="vptree(leaf_rows=1000)"))
    assert len(all_pairs) == 60 * 400
    radius = all_pairs[5][3]
    for method in ("vptree(leaf_rows=4)", "covertree", "navnet"):
        knn_result = netjoin.join(left, right, metric=metric, k=4, method=method, shard_rows=150)
        assert list_pairs(knn_result) == [pair for pair in all_pairs if pair[2] <= 4]
        range_result = netjoin.join(left, right, metric=metric, radius=radius, method=method)
        assert list_pairs(range_result) == [pair for pair in all_pairs if pair[3] <= radius]


@pytest.mark.parametrize("shape", datasets.GENERATORS)
def test_result_is_exact_or_within_eps_on_degenerate_data(shape):
    rows = datasets.create_rows(shape, 400, 5) + np.float32(
        0.5 if shape is datasets.generate_integer_grid else 0
    )  # cosine rejects zero rows
    for method_index, method in enumerate(METHODS):
        metric = ("euclidean", "cosine")[method_index % 2]
        eps = 0.0 if (method_index + datasets.GENERATORS.index(shape)) % 3 else 0.5
        result = netjoin.join(rows, k=3, method=method, metric=metric, eps=eps, shard_rows=300)
        guarantees.assert_within_eps(result, rows, None, 3, metric, eps)


@pytest.mark.parametrize(("k", "radius"), [(3, None), (None, 2.0), (2, 1.0)])
@pytest.mark.parametrize("method", METHODS)
def test_groups_predicates_and_duplicates_on_disk(method, k, radius):
    rng = np.random.default_rng(0)
    rows = rng.integers(5, size=(300, 3)) + 0.5
    times = rng.integers(20, size=300)
    groups = np.where(rng.random(300) < 0.6, 0, rng.integers(40, size=300))
    table = pa.table({"vector": rows.tolist(), "group": groups, "time": times})
    with force_low_memory():
        result = netjoin.join(table, k=k, radius=radius, by="group", where="time > time", method=method, shard_rows=200)
    is_eligible = (groups[:, None] == groups) & (times[:, None] > times)
    assert list_pairs(result) == oracle.find_pairs(oracle.compute_distance_matrix(rows, rows), is_eligible, k, radius)


@pytest.mark.parametrize("method", ["vptree", "covertree", "navnet"])
def test_pruning_and_eps_reduce_the_distance_count(method):
    left, right = (
        datasets.create_rows(datasets.generate_gaussian, row_count, 4, seed=row_count) for row_count in (300, 4000)
    )
    exact, approximate = (netjoin.join(left, right, k=5, eps=eps, method=method) for eps in (0, 1))
    guarantees.assert_within_eps(approximate, left, right, 5, eps=1)
    assert 1.5 * approximate.report["work"]["distances_scored"] < exact.report["work"]["distances_scored"] < 300 * 400


def test_approximate_search_meets_the_recall_target():
    left, right = (
        datasets.create_rows(datasets.generate_gaussian, row_count, 8, seed=row_count) for row_count in (12_000, 3000)
    )
    result = netjoin.join(left, right, k=3, recall=0.8, method="vptree(strategy=priority)")
    assert not result.report["promise"]["ran_exactly"]
    assert 0.8 <= guarantees.compute_recall(result, left, right, 3, query_rows=np.arange(500)) < 1


@pytest.mark.parametrize("method", ["covertree", "navnet"])
def test_many_identical_vectors_are_inserted_in_bulk(method):
    right = pa.table({"vector": [[0.5, 1.5]] * 8000, "time": np.arange(8000)})
    result = netjoin.join(right.slice(7998), right, k=2, where="time <= time", method=method)
    assert result.to_arrays().rows.tolist() == [[7998, 7999], [7999, -1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "navnet", "metric": "dot"}, "navnet cannot search under dot"),
        ({"method": "vptree(strategy=best)"}, "`strategy` of vptree is 'best'"),
        ({"method": "vptree(leaf_rows=0)"}, "`leaf_rows` of vptree is 0"),
        ({"method": "navnet(links=0)"}, "`links` of navnet is 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(np.eye(3), **options)


@pytest.mark.parametrize("metric", ["euclidean", "poincare"])
def test_plan_estimates_the_doubling_dimension(metric):
    rng = np.random.default_rng(0)
    for dimension in (1, 3, 6):
        rows = (rng.random((3000, dimension)) @ np.linalg.qr(rng.normal(size=(20, dimension)))[0].T / 4).astype("f4")
        plan = netjoin.plan(rows, metric=metric, method="vptree")
        assert plan.measures.doubling_dimension == pytest.approx(dimension, abs=1)  # a line has up to 1.6
        assert f"doubling dimension {plan.measures.doubling_dimension:.1f}" in str(plan)
    assert netjoin.plan(rows, metric="dot").measures.doubling_dimension is None
