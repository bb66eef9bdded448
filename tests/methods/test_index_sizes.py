"""Each method's index is no larger than its estimate, and the plan reserves memory for that estimate."""

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from netjoin_workers.methods.local_join import LocalJoin
from support import datasets
from support.geometry import generate_shapes, to_shape_input

QUERY_COUNT = 50
POINT_COUNT = 3000
METHODS_BY_METRIC = {
    "euclidean": [
        "kdtree", "kdtree(leaf_rows=1)", "bbd(leaf_rows=4)", "twomeans", "spill(overlap=0.1)", "forest(trees=12)",
        "vptree", "covertree", "navnet(links=16)", "quadtree", "quadtree(leaf_rows=1, coarse=ring)", "wspd",
        "lsh(tables=12, bucket_rows=8)", "dolphinn", "twonets(cell_rows=4)", "jl(dimensions=500)", "bourgain",
    ],
    "jaccard": ["postings", "minhash"],
    "levenshtein": ["edits"],
    "hamming": ["bits"],
    "ulam": ["ck"],
    "segments": ["cones"],
}  # fmt: skip


def generate_inputs(metric):
    """Return the left and right inputs of a join under `metric`."""
    rng = np.random.default_rng(0)
    match metric:
        case "segments":
            return rng.normal(size=(QUERY_COUNT, 3)), to_shape_input(
                metric, *generate_shapes(metric, POINT_COUNT, 3, rng)
            )
        case "euclidean":
            rows = datasets.create_rows(datasets.generate_gaussian, POINT_COUNT, 24)
        case "jaccard":
            rows = rng.integers(10**9, size=(POINT_COUNT, 20))
        case "levenshtein":
            rows = pa.table({"text": [str(value) for value in rng.integers(10**18, size=POINT_COUNT)]})
        case "hamming":
            rows = rng.integers(4, size=(POINT_COUNT, 20))
        case "ulam":
            rows = rng.random((POINT_COUNT, 24)).argsort(axis=1)
    return rows[:QUERY_COUNT], rows


@pytest.mark.parametrize(
    ("metric", "method"), [(metric, method) for metric, methods in METHODS_BY_METRIC.items() for method in methods]
)
def test_index_size_is_within_the_estimate(metric, method, monkeypatch):
    indexed_shards = []
    original_method = LocalJoin.get_or_build_index

    def record_shard(join: LocalJoin, *arguments):
        indexed_shards.append(join.shard)
        return original_method(join, *arguments)

    monkeypatch.setattr(LocalJoin, "get_or_build_index", record_shard)
    inputs = generate_inputs(metric)
    options = {"method": method} | ({} if metric == "segments" else {"metric": metric})
    plan = netjoin.plan(*inputs, **options)
    netjoin.join(*inputs, **options)
    shard = max(indexed_shards, key=lambda shard: shard.count_bytes())
    actual_bytes = shard.cache.count_index_bytes()
    code_bytes = 3 * plan.dimensions * len(shard.points)
    estimated_bytes = plan.selected_method.estimate_index_bytes(len(shard.points), plan.dimensions)
    assert estimated_bytes / 12 < actual_bytes <= estimated_bytes + code_bytes


def test_large_index_gets_smaller_shards_or_an_error():
    small_index, large_index = (
        netjoin.plan((1e7, 64), method=f"forest(trees={tree_count})", memory_limit="1GB") for tree_count in (1, 32)
    )
    assert large_index.layout.shard_rows < small_index.layout.shard_rows / 4
    assert large_index.layout.shard_group_rows < small_index.layout.shard_group_rows / 4
    with pytest.raises(netjoin.NetjoinError, match=r"Raise `memory_limit`.*smaller index than jl\(dimensions=4096\)"):
        netjoin.plan((1e6, 8192), method="jl(dimensions=4096)", memory_limit="1GB")
