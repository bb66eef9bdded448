"""`netjoin.audit`, a job's own audit, and `netjoin.plan`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from netjoin_workers.methods.scan import Scan
from support import datasets
from support.guarantees import compute_recall


@pytest.fixture
def input_path(tmp_path):
    rows = datasets.create_rows(datasets.generate_blobs, 3000, 24)
    pq.write_table(pa.table({"vector": rows.tolist()}), tmp_path / "rows.parquet", row_group_size=500)
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("shape", datasets.GENERATORS)
def test_an_exact_join_passes(shape, metric):
    audit = netjoin.audit(netjoin.join(datasets.create_rows(shape, 300, 9), k=4, metric=metric))
    assert (audit["rows"], audit["recall"], audit["passed"]) == (300, 1.0, True)


def test_the_audit_measures_what_the_oracle_measures():
    rows = datasets.create_rows(datasets.generate_gaussian, 900, 20)
    result = netjoin.join(rows, k=5, eps=2.0, shard_rows=100)
    audit = netjoin.audit(result)
    assert audit["recall"] == pytest.approx(compute_recall(result, rows, None, 5))
    assert audit["recall"] < 1
    assert 1 < audit["worst_ratio"] <= 3


def test_a_result_audited_against_other_rows_fails():
    left, right = (
        datasets.create_rows(datasets.generate_gaussian, 200, 8),
        datasets.create_rows(datasets.generate_gaussian, 200, 8, seed=1),
    )
    result = netjoin.join(left, right)
    never_matched = np.setdiff1d(np.arange(200), result.to_arrays().rows)[0]
    right = right.copy()
    right[never_matched] = left[7]
    audit = netjoin.audit(result, left=left, right=right)
    assert not audit["passed"]
    assert audit["recall"] < 1
    assert "distances differ" in netjoin.audit(result, left=left * 2, right=right)["text"]


def create_grid_table(rows, seed):
    """Return points on a small integer grid, where ties and copies are common."""
    rng = np.random.default_rng(seed)
    scores = [None if score == 0 else score for score in rng.integers(5, size=rows).tolist()]
    return pa.table({"v": rng.integers(9, size=(rows, 2)).tolist(), "g": rng.choice(["a", "b"], rows), "score": scores})


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    join_type=st.sampled_from(["semi", "anti", "mutual", "greedy", "connected"]),
    radius_options=st.sampled_from(
        [{"radius": 0}, {"radius": 1.5}, {"radius": 2, "eps": 1.0}, {"radius": 1, "recall": 0.9}]
    ),
    pairing=st.sampled_from([{}, {"radius": None}, {"k": 3}, {"k": 2, "where": "score < score"}]),
    keep=st.sampled_from(["first", ("max", "score"), ("min", "g")]),
    by=st.sampled_from([None, "g"]),
    is_self_join=st.booleans(),
)
def test_every_type_of_result_passes(seed, join_type, radius_options, pairing, keep, by, is_self_join):
    if join_type in ("greedy", "connected"):
        result = netjoin.dedup(create_grid_table(60, seed), groups=join_type, keep=keep, by=by, **radius_options)
    else:
        result = netjoin.join(
            create_grid_table(60, seed),
            None if is_self_join else create_grid_table(50, seed + 1),
            how=join_type,
            by=by,
            **radius_options | pairing,
        )
    audit = netjoin.audit(result, 40)
    assert (audit["rows"], audit["passed"]) == (40, True)
    assert audit["recall"] == 1 or "eps" in radius_options


@pytest.mark.parametrize(
    ("options", "reported_options", "recall"),
    [
        ({"how": "semi", "radius": 1.5}, {"radius": 2.5}, 1 / 2),
        ({"how": "anti", "radius": 1.5}, {"radius": 2.5}, 1 / 2),
        ({"how": "anti", "radius": 2.5}, {"radius": 1.5}, 1),
        ({"how": "mutual", "k": 1}, {"k": 2}, 3 / 4),
        ({"how": "mutual", "k": 2}, {"k": 1}, 1),
        ({"radius": 1.5}, {"radius": 2.5}, 1 / 2),
        ({"radius": 2.5}, {"radius": 1.5}, 1),
        ({"radius": 2.5, "keep": ("max", "x")}, {"dedup": ["first", None, "greedy"]}, 1),
        ({"radius": 1.5, "groups": "connected"}, {"radius": 2.5}, 1 / 3),
        ({"radius": 2.5, "groups": "connected"}, {"radius": 1.5}, 1),
    ],
)
def test_a_result_fails_an_audit_against_other_options(options, reported_options, recall):
    result = (netjoin.join if "how" in options else netjoin.dedup)(pa.table({"x": [0, 1, 10, 12]}), on="x", **options)
    assert netjoin.audit(result)["passed"]
    result.report["options"] |= reported_options
    audit = netjoin.audit(result)
    assert (audit["passed"], audit["recall"]) == (False, pytest.approx(recall))


def test_a_missed_copy_is_noticed_at_a_radius_of_zero():
    result = netjoin.join(np.array([[1.0]]), np.array([[2.0]]), radius=0)
    assert not netjoin.audit(result, left=np.array([[2.0]]), right=np.array([[2.0]]))["passed"]


def test_a_faulty_join_is_caught_before_it_is_written(monkeypatch, tmp_path):
    def push_first_point(self, join, _):
        query_indices = np.arange(len(join.queries), dtype=np.int32)
        join.collector.bounds[:] = np.inf
        join.push_candidates(query_indices, np.zeros_like(query_indices))

    monkeypatch.setattr(Scan, "search_exact", push_first_point)
    with pytest.raises(AssertionError, match="No output was written"):
        netjoin.join(
            datasets.create_rows(datasets.generate_gaussian, 50, 8),
            datasets.create_rows(datasets.generate_gaussian, 60, 8, 1),
            method="scan",
            out=tmp_path / "out",
        )
    assert not list(tmp_path.iterdir())


def test_an_opened_result_is_audited_from_its_files_unless_they_changed(input_path, tmp_path):
    netjoin.join(input_path, k=3, out=tmp_path / "out")
    assert netjoin.audit(netjoin.open(tmp_path / "out"), sample=50)["passed"]
    pq.write_table(pq.read_table(input_path)[::-1], input_path)
    with pytest.raises(netjoin.NetjoinError, match="changed"):
        netjoin.audit(tmp_path / "out")


def test_the_same_job_is_returned_and_another_refused(input_path, tmp_path):
    rows = datasets.create_rows(datasets.generate_gaussian, 100, 4)
    for name, data, other in (("files", input_path, rows), ("memory", rows, rows + 1)):
        out = tmp_path / name
        first = netjoin.join(data, k=2, out=out)
        assert netjoin.join(data, k=2, out=out).report == first.report
        with pytest.raises(netjoin.NetjoinError, match="differs in: k"):
            netjoin.join(data, k=3, out=out)
        with pytest.raises(netjoin.NetjoinError, match="left input"):
            netjoin.join(other, k=2, out=out)
        assert len(netjoin.join(other, k=3, out=out, overwrite=True)) == 300


@pytest.mark.parametrize(
    ("options", "rows"), [({"dedup": True, "keep": ("max", "g")}, 60), ({"how": "anti"}, 0), ({"how": "semi"}, 60)]
)
def test_the_plan_counts_the_rows_of_each_type_of_result(options, rows):
    assert netjoin.plan(create_grid_table(60, 0), radius=20, **options).output_rows == rows


def test_a_plan_from_sizes_has_the_metrics_own_rows():
    bits, numbers = (netjoin.plan((1e7, 256), metric=metric) for metric in ("hamming", "euclidean"))
    assert (bits.method, bits.dimensions, numbers.dimensions) == ("bits", 32, 256)
    assert netjoin.plan((1e7, 12), metric="levenshtein", radius=1, dedup=True).method == "edits"
    with pytest.raises(netjoin.NetjoinError, match="latitude"):
        netjoin.plan((1e7, 3), metric="haversine")


def test_the_plan_describes_the_job_and_writes_nothing(input_path, tmp_path):
    options = {"k": 4, "shard_rows": 500, "partition": "lsh", "out": tmp_path / "out"}
    plan = netjoin.plan(input_path, **options)
    assert list(tmp_path.iterdir()) == [input_path]
    result = netjoin.join(input_path, **options)
    assert (plan.output_rows, plan.partition, plan.method) == (len(result), "lsh", result.report["plan"]["method"])
    assert plan.shards == pytest.approx(result.report["work"]["data_shards"], rel=0.5)
    assert 4 < plan.measures.intrinsic_dimension < 14
    assert "12,000 rows" in str(plan)


def test_the_plan_records_the_reasons_for_its_choices(input_path):
    automatic = netjoin.plan(input_path, k=4).reasons
    explicit = netjoin.plan(input_path, k=4, shard_rows=500, method="scan", workers=2).reasons
    assert "fits in memory" in automatic["store"] and "cluster" in explicit["store"]
    assert "fastest" in automatic["method"] and explicit["method"] == "`method` was given"
    assert "cores" in automatic["shard_rows"] and explicit["shard_rows"] == "`shard_rows` was given"


def test_the_report_names_the_methods_that_ran(input_path):
    assert netjoin.join(input_path, k=4, method="scan").report["work"]["methods"] == ["scan"]


def test_shard_bounds_that_exceed_the_cache_are_refused_with_a_limit_that_works():
    def plan_join(memory_limit):
        return netjoin.plan((2e7, 128), k=10, workers=4, memory_limit=memory_limit)

    with pytest.raises(netjoin.NetjoinError, match="The bounds of about") as error:
        plan_join("450MB")
    (suggested_limit,) = re.findall(r"to (\d+MB)", str(error.value))
    assert plan_join(suggested_limit).shards > 100
