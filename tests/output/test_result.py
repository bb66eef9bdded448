"""A result has the same content in every format, from memory or from disk."""

import gc
import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.errors import OptionError, OutputError
from netjoin.output import (
    create_join_schema,
    create_temporary_directory,
    format_v1,
    manifest,
    open_destination,
    write_part,
)
from netjoin.output.result import Result
from support import oracle

# Rows 0 and 1 are copies, so some distances are exactly 0.
POINTS = np.array([[0, 0], [0, 0], [3, 4], [9, 12]], np.float32)


@pytest.fixture(params=["memory", "disk"])
def out(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "out"


def test_arrays_are_the_neighbours_in_rank_order(out):
    left, right = np.random.default_rng(0).random((2, 50, 3))
    result = netjoin.join(left, right, k=4, out=out, shard_rows=16)
    rows, distances = oracle.find_nearest(left, right, 4)
    np.testing.assert_array_equal(result.to_arrays().rows, rows)
    np.testing.assert_allclose(result.to_arrays().distances, distances, rtol=1e-12)
    assert (len(result), result.path) == (200, out and str(out))


def test_short_rows_are_padded_in_arrays_only(out):
    result = netjoin.join(POINTS[:1], POINTS[2:], k=3, out=out)
    rows, distances = result.to_arrays()
    assert (rows.tolist(), distances.tolist()) == ([[0, 1, -1]], [[5, 15, np.inf]])
    assert result.to_sparse().toarray().tolist() == [[5, 15]]
    assert len(result.to_arrow()) == 2


def test_include_self_puts_each_row_first_even_among_copies(out):
    result = netjoin.join(POINTS, k=1, out=out)
    rows, distances = result.to_arrays(include_self=True)
    assert rows.tolist() == [[0, 1], [1, 0], [2, 0], [3, 2]]
    assert distances.tolist() == [[0, 0], [0, 0], [0, 5], [0, 10]]
    sparse = result.to_sparse(include_self=True)
    assert (sparse.indices.tolist(), sparse.data.tolist()) == (rows.ravel().tolist(), distances.ravel().tolist())


def test_include_self_needs_a_self_join():
    with pytest.raises(OptionError, match="only to a self-join"):
        netjoin.join(POINTS, POINTS.copy()).to_arrays(include_self=True)


def test_a_sparse_matrix_stores_distances_of_zero(out):
    sparse = netjoin.join(POINTS, k=1, out=out).to_sparse()
    assert (sparse.shape, sparse.indptr.tolist(), sparse.data.tolist()) == ((4, 4), [0, 1, 2, 3, 4], [0, 0, 5, 10])


def test_frames_keep_large_ids_lists_and_categories(out):
    ids = [2**53 + 1, None, 2, 3]
    data = pa.table({"v": list(POINTS), "id": ids, "kind": pa.array(list("abab")).dictionary_encode()})
    result = netjoin.join(data, columns={"right": ["v", "kind"]}, out=out)
    for frame in (result.to_pandas(), result.to_dask().compute()):
        assert frame["right_id"].tolist() == [pd.NA, 2**53 + 1, 2**53 + 1, 2]
        assert frame["right_v"].iloc[3].tolist() == [3, 4]
        assert frame["right_kind"].tolist() == list("baaa")
    assert result.to_dask()["distance"].sum().compute() == 15


def test_an_empty_result_converts_to_every_format(out):
    result = netjoin.join(POINTS, POINTS[:0], k=2, out=out)
    assert result.to_arrays().rows.tolist() == [[-1, -1]] * 4
    assert (result.to_sparse().shape, result.to_sparse().nnz) == ((4, 0), 0)
    assert list(result.to_dask().compute()) == list(result.to_pandas()) == ["left_row", "right_row", "rank", "distance"]
    assert result.summary().startswith("0 pairs, 4 unmatched rows")


@pytest.mark.parametrize(
    ("function", "options", "counts"),
    [
        (netjoin.join, {"how": "left"}, "6 pairs, 1 unmatched rows"),
        (netjoin.join, {"how": "semi"}, "3 rows with a match, 1 without"),
        (netjoin.join, {"how": "anti"}, "1 rows without a match, 3 with one"),
        (netjoin.dedup, {}, "3 rows kept, 2 dropped"),
    ],
)
def test_the_summary_counts_what_each_type_of_result_holds(function, options, counts):
    result = function(np.vstack([POINTS, [np.nan, 0]]), radius=5, on_invalid="skip", **options)
    assert result.summary().startswith(f"{counts}, 1 rejected. Exact. ")


def test_a_result_opens_as_it_was_returned(tmp_path):
    result = netjoin.join(POINTS, k=2, out=tmp_path / "out")
    opened = netjoin.open(tmp_path / "out")
    assert opened.to_arrow().equals(result.to_arrow())
    assert opened.report == result.report
    assert opened.rejects.to_pydict() == {"side": [], "row": [], "reason": []}
    assert str(tmp_path / "out") in repr(opened)
    assert "8 pairs" in repr(opened)


def test_a_lazy_frame_keeps_a_temporary_result_alive(tmp_path):
    directory = create_temporary_directory(tmp_path)
    schema = create_join_schema([], [])
    with open_destination(f"{directory.path}/out", [], False, None) as destination:
        write_part(destination.staging_directory, 0, pa.table([[0], [1], [1], [2.5]], schema=schema))
        destination.publish_result(schema, {})
    frame = Result.open(destination.path, keep_alive=directory).to_dask()
    del directory
    gc.collect()
    assert frame.compute()["distance"].tolist() == [2.5]


@pytest.mark.parametrize(
    ("corrupt_result", "message"),
    [
        (lambda out: (out / "_report.parquet").unlink(), "no finished result"),
        (lambda out: os.truncate(out / "_report.parquet", 9), "no finished result"),
        (lambda out: (out / "part-000000.parquet").unlink(), "part-000000.parquet is missing"),
        (lambda out: os.truncate(out / "part-000000.parquet", 9), "part-000000.parquet is missing or has changed"),
    ],
)
def test_a_corrupt_result_does_not_open(tmp_path, corrupt_result, message):
    netjoin.join(POINTS, out=tmp_path / "out")
    corrupt_result(tmp_path / "out")
    with pytest.raises(OutputError, match=message):
        netjoin.open(tmp_path / "out")


def test_a_result_is_stored_under_the_names_of_format_1(tmp_path):
    netjoin.join(np.vstack([POINTS, [np.nan, 0]]), on_invalid="skip", out=tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", "_report.parquet", "part-000000.parquet"]
    record = json.loads(pq.read_schema(tmp_path / "out/_report.parquet").metadata[b"netjoin"])
    assert (record["format"], sorted(record)) == (1, ["format", "generation", "manifest", "rejects", "report"])
    assert [sorted(part) for part in record["manifest"]] == [["bytes", "footer_digest", "name", "rows"]]
    rejects_schema = pq.read_schema(tmp_path / "_out.rejects.parquet")
    assert rejects_schema.names == ["side", "row", "reason"]
    assert rejects_schema.metadata[b"netjoin rejects"].decode() == record["rejects"]


def test_a_later_format_does_not_open(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format_v1, "FORMAT_VERSION", 2)
        manifest.write_manifest(str(tmp_path), create_join_schema([], []), {})
    with pytest.raises(OutputError, match=r"format 2.*Upgrade"):
        netjoin.open(tmp_path)


def create_result(out, table, k):
    report = {"options": {"k": k, "self_join": True}, "rows": {"left": 4, "right": 4}}
    if out is None:
        return Result.from_tables(table.schema, [table[:1], table[1:]], report)
    with open_destination(out, [], False, None) as destination:
        write_part(destination.staging_directory, 0, table[:1])
        write_part(destination.staging_directory, 1, table[1:])
        destination.publish_result(table.schema, report)
    return Result.open(out)


def test_unmatched_rows_and_rows_of_any_length_make_matrices(out):
    columns = [[0, 0, 1, 2, 3], [2, 1, None, 0, None], [1, 2, None, 1, None], [0.0, 2.0, None, 0.5, None]]
    result = create_result(out, pa.table(columns, schema=create_join_schema([], [], how="left")), None)
    assert result.to_arrays().rows.tolist() == [[2, 1], [-1, -1], [0, -1], [-1, -1]]
    assert result.to_arrays(include_self=True).rows.tolist() == [[0, 2, 1], [1, -1, -1], [2, 0, -1], [3, -1, -1]]
    sparse = result.to_sparse()
    assert (sparse.indptr.tolist(), sparse.data.tolist()) == ([0, 2, 2, 3, 3], [0, 2, 0.5])
    assert result.to_pandas()["right_row"].dtype == "Int64"


def test_a_result_without_pairs_has_no_matrix(out):
    table = pa.table({"row": [0, 1], "keep": [True, False]})
    result = create_result(out, table, 1)
    assert result.to_arrow().equals(table)
    with pytest.raises(OptionError, match=r"rows \(row, keep\), not pairs"):
        result.to_sparse()


def test_batches_are_the_rows_in_order(out):
    result = netjoin.join(np.random.default_rng(0).random((90, 2)), k=3, out=out, shard_rows=8)
    assert len(result.parts) > 1
    assert pa.Table.from_batches(result.to_batches()).equals(result.to_arrow())
    assert next(result.to_batches(["distance", "rank"])).schema.names == ["distance", "rank"]
    with pytest.raises(OptionError, match="no column 'other'"):
        next(result.to_batches(["other"]))


def test_large_arrays_are_copied_in_parts_and_belong_to_the_caller(out):
    points = np.arange(70_000.0)[:, None]
    result = netjoin.join(points + 0.25, points, k=2, out=out)
    result.to_arrays().rows[:] = 0
    assert len(result.parts) > 1
    np.testing.assert_array_equal(result.to_arrays().rows[:-1], points[:-1] + np.array([0, 1]))
