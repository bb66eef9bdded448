"""A result directory is readable by any Parquet reader, appears atomically, and replaces only netjoin's files."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.errors import OutputError
from netjoin.output import create_join_schema, create_temporary_directory, open_destination, write_part
from support import oracle

SCHEMA = create_join_schema([], [pa.field("id", pa.int64())])
REJECTED_ROW = {"side": "left", "row": 3, "reason": "null"}
REJECTS_TABLE = pa.Table.from_pylist([REJECTED_ROW])
READERS = {
    "pandas": lambda directory: pa.Table.from_pandas(pd.read_parquet(directory)),
    "pyarrow": pq.read_table,
    "polars": lambda directory: pl.read_parquet(directory).to_arrow(),
    "duckdb": lambda directory: pa.table(duckdb.read_parquet(f"{directory}/*.parquet")),
    "dask": lambda directory: pa.Table.from_pandas(dd.read_parquet(directory).compute(), preserve_index=False),
}


def create_part(*ids):
    row_count = len(ids)
    return pa.table([range(row_count), range(row_count), [1] * row_count, [0.5] * row_count, ids], schema=SCHEMA)


def publish_ids(out, *ids, overwrite=False, work_dir=None, rejects=()):
    with open_destination(out, [], overwrite, work_dir) as destination:
        write_part(destination.staging_directory, 0, create_part(*ids))
        destination.publish_result(SCHEMA, {"ids": ids}, rejects)


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_sees_the_pairs_of_a_join(tmp_path, reader):
    left, right = np.random.default_rng(0).random((2, 60, 4))
    names = [f"row {row}" for row in range(60)]
    data = pa.table({"v": list(right), "id": names, "kind": pa.array(["even", "odd"] * 30).dictionary_encode()})
    netjoin.join(left, data, k=2, columns=["kind"], out=tmp_path / "out", shard_rows=16)

    actual = READERS[reader](tmp_path / "out").to_pydict()
    rows, distances = oracle.find_nearest(left, right, 2)
    assert actual == {
        "left_row": np.repeat(range(60), 2).tolist(),
        "right_row": rows.ravel().tolist(),
        "rank": [1, 2] * 60,
        "distance": pytest.approx(distances.ravel().tolist(), rel=1e-12),
        "right_id": [names[row] for row in rows.ravel()],
        "right_kind": [["even", "odd"][row % 2] for row in rows.ravel()],
    }
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_sees_the_columns_of_an_empty_result(tmp_path, reader):
    netjoin.join(np.empty((0, 2)), pa.table({"v": [[1.0, 2.0]], "id": [7]}), out=tmp_path / "out")
    actual = READERS[reader](tmp_path / "out")
    assert (actual.num_rows, actual.schema.names, actual.schema.types) == (0, SCHEMA.names, SCHEMA.types)
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", "_report.parquet", "part-000000.parquet"]


@pytest.mark.parametrize("reader", READERS)
def test_a_large_id_stays_exact_in_a_column_with_a_null(tmp_path, reader):
    publish_ids(tmp_path / "out", 2**53 + 1, None)
    assert READERS[reader](tmp_path / "out")["right_id"].to_pylist() == [2**53 + 1, None]


def test_a_part_written_twice_is_published_once_and_a_temporary_file_is_not(tmp_path):
    with open_destination(tmp_path / "out", [], False, None) as destination:
        for index in (10, 2, 10):
            write_part(destination.staging_directory, index, create_part(index))
        Path(destination.staging_directory, ".abandoned.draft").touch()
        assert not (tmp_path / "out").exists()
        destination.publish_result(SCHEMA, {})
    assert pq.read_table(tmp_path / "out")["right_id"].to_pylist() == [2, 10]
    assert len(os.listdir(tmp_path / "out")) == 4


def test_a_late_task_does_not_recreate_its_directory(tmp_path):
    with pytest.raises(OutputError, match="Cannot write"):
        write_part(str(tmp_path / "gone"), 0, create_part(1))
    assert not read_contents(tmp_path)


@pytest.mark.parametrize("out", ["data", "data/input.parquet", ".", "data/out", "link", "link/out"])
def test_out_never_overlaps_an_input(tmp_path, out):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"v": [[1.0], [2.0]]}), tmp_path / "data/input.parquet")
    (tmp_path / "link").symlink_to("data")
    original_contents = read_contents(tmp_path)
    with pytest.raises(OutputError, match="overlaps the input"):
        netjoin.join(tmp_path / "data", out=tmp_path / out, overwrite=True)
    assert read_contents(tmp_path) == original_contents


@pytest.mark.parametrize("pattern", ["", "/part-*"])
def test_a_result_that_is_an_input_is_not_overwritten(tmp_path, pattern):
    publish_ids(tmp_path / "out", 1, 2)
    with pytest.raises(OutputError, match="overlaps the input"):
        netjoin.join(f"{tmp_path}/out{pattern}", on="distance", out=tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("has_result", [False, True])
@pytest.mark.parametrize("foreign_path", ["out/notes.txt", "out/part-000007.parquet", "_out.netjoin/scratch/notes.txt"])
def test_files_that_netjoin_did_not_write_are_never_removed(tmp_path, foreign_path, has_result):
    if has_result:
        publish_ids(tmp_path / "out", 1)
    (tmp_path / foreign_path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / foreign_path).write_text("user data")
    original_contents = read_contents(tmp_path)
    with pytest.raises(OutputError, match="did not write"):
        publish_ids(tmp_path / "out", 2, overwrite=True)
    assert read_contents(tmp_path) == original_contents


def test_a_file_put_in_out_during_the_job_is_kept(tmp_path):
    with open_destination(tmp_path / "out", [], True, None) as destination:
        (tmp_path / "out").mkdir()
        (tmp_path / "out/notes.txt").write_text("user data")
        with pytest.raises(OutputError, match=r"notes\.txt"):
            destination.publish_result(SCHEMA, {})
    assert (tmp_path / "out/notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    ("out", "work_dir", "message"),
    [
        ("../file", None, "is a file"),
        ("../file/out", None, "Cannot (prepare|make)"),
        (".", None, "working directory"),
        ("out", "out/work", "`work_dir` is inside"),
        ("nowhere://bucket/out", None, "cannot open"),
        ("", None, "Pass the path"),
    ],
)
def test_an_invalid_out_is_rejected(tmp_path, monkeypatch, out, work_dir, message):
    (tmp_path / "file").write_text("user data")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    original_contents = read_contents(tmp_path)
    with pytest.raises(OutputError, match=message):
        publish_ids(out, 1, overwrite=True, work_dir=work_dir)
    assert read_contents(tmp_path) == original_contents


def test_out_may_be_a_symlink_to_an_empty_directory(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    publish_ids(tmp_path / "link", 1)
    assert (tmp_path / "link").is_symlink()
    assert len(pq.read_table(tmp_path / "real")) == 1


def test_a_result_is_replaced_only_with_overwrite(tmp_path):
    publish_ids(tmp_path / "out", 1)
    with pytest.raises(OutputError, match="already holds a result"):
        publish_ids(tmp_path / "out", 2)
    publish_ids(tmp_path / "out", 3, overwrite=True)
    with open_destination(tmp_path / "out", [], False, None) as destination:
        assert destination.existing_report == {"ids": [3]}
    assert os.listdir(tmp_path) == ["out"]


def test_an_overwrite_that_fails_at_the_last_step_leaves_the_old_result(tmp_path):
    publish_ids(tmp_path / "out", 1)
    original_contents = read_contents(tmp_path)
    rename = os.rename

    def fail_for_staging(source, target):
        if source.endswith("staging"):
            raise OSError("no space left")
        rename(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OutputError, match="no space left"):
        patch.setattr(os, "rename", fail_for_staging)
        publish_ids(tmp_path / "out", 2, overwrite=True)
    assert read_contents(tmp_path) == original_contents


def test_a_corrupt_result_is_refused_and_can_be_overwritten(tmp_path):
    publish_ids(tmp_path / "out", 1)
    (tmp_path / "out/part-000000.parquet").unlink()
    with pytest.raises(OutputError, match="corrupt"):
        publish_ids(tmp_path / "out", 2)
    publish_ids(tmp_path / "out", 2, overwrite=True)
    assert pq.read_table(tmp_path / "out")["right_id"].to_pylist() == [2]


def test_a_second_job_is_locked_out_and_changes_nothing(tmp_path):
    with open_destination(tmp_path / "out", [], False, None) as first:
        write_part(first.staging_directory, 0, create_part(1))
        for _ in range(2):
            with pytest.raises(OutputError, match="Another job"):
                publish_ids(tmp_path / "out", 2, overwrite=True)
        first.publish_result(SCHEMA, {})
    assert pq.read_table(tmp_path / "out")["right_id"].to_pylist() == [1]


def test_the_next_job_cleans_up_after_one_killed_between_the_renames(tmp_path):
    out, work_dir = tmp_path / "out", tmp_path / "work"
    publish_ids(out, 1)
    script = Path(__file__).with_name("die_between_renames.py")
    assert subprocess.run([sys.executable, script, out, work_dir]).returncode == 9
    assert not out.exists()
    with open_destination(out, [], False, work_dir) as destination:
        assert destination.existing_report == {"ids": [1]}
        assert os.listdir(destination.staging_directory) == os.listdir(destination.scratch_directory) == []
    assert sorted(os.listdir(tmp_path)) == ["out", "work"]
    assert os.listdir(work_dir) == []


def test_a_result_can_be_moved(tmp_path):
    publish_ids(tmp_path / "out", 1)
    shutil.move(tmp_path / "out", tmp_path / "moved")
    assert netjoin.open(tmp_path / "moved").to_arrow().equals(create_part(1))


def test_a_temporary_directory_is_deleted_by_its_owner_and_not_by_a_copy(tmp_path):
    directory = create_temporary_directory(tmp_path)
    pickle.loads(pickle.dumps(directory))
    gc.collect()
    assert os.listdir(tmp_path) == [os.path.basename(directory.path)]
    del directory
    gc.collect()
    assert os.listdir(tmp_path) == []


def test_rejects_are_stored_next_to_their_result_and_deleted_with_it(tmp_path):
    rejects_path = tmp_path / "_out.rejects.parquet"
    publish_ids(tmp_path / "out", 1, rejects=[REJECTS_TABLE, REJECTS_TABLE])
    assert (
        netjoin.open(tmp_path / "out").rejects.to_pylist()
        == pq.read_table(rejects_path).to_pylist()
        == 2 * [REJECTED_ROW]
    )
    old_result = netjoin.open(tmp_path / "out")
    publish_ids(tmp_path / "out", 2, overwrite=True, rejects=[REJECTS_TABLE[:0]])
    assert os.listdir(tmp_path) == ["out"]
    with pytest.raises(OutputError, match="missing"):
        len(old_result.rejects)


def test_a_user_file_is_never_mistaken_for_rejects(tmp_path):
    pq.write_table(REJECTS_TABLE, tmp_path / "_out.rejects.parquet")
    publish_ids(tmp_path / "out", 1)
    original_contents = read_contents(tmp_path)
    with pytest.raises(OutputError, match="did not write"):
        publish_ids(tmp_path / "out", 2, overwrite=True, rejects=[REJECTS_TABLE])
    assert read_contents(tmp_path) == original_contents
    assert len(original_contents) == 5 and not len(netjoin.open(tmp_path / "out").rejects)


def test_rejects_are_published_after_an_interrupt_during_the_rename(tmp_path, monkeypatch):
    rename = os.rename

    def rename_and_interrupt(source, target):
        rename(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_ids(tmp_path / "out", 1, rejects=[REJECTS_TABLE])
    assert netjoin.open(tmp_path / "out").rejects.to_pylist() == [REJECTED_ROW]
