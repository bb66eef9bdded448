"""`Index.add` with `replace`, columns whose type changes, and row numbers that `remove` rejects."""

import itertools
import json
import os
from datetime import datetime

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin import Index, NetjoinError
from netjoin.cli import main


def create_table(values_by_id):
    return pa.table({"id": list(values_by_id), "value": pa.array(values_by_id.values(), pa.float64())})


def write_file(path, values_by_id):
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pq.write_table)(create_table(values_by_id), path)
    return path


def read_live_rows(index):
    """Return (id, value) pairs, by value."""
    pairs = netjoin.join(pa.table({"value": [0.0]}), index, radius=1e6).to_arrow()
    return list(zip(pairs["right_id"].to_pylist(), pairs["distance"].to_pylist(), strict=True))


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "data").mkdir()
    write_file(tmp_path / "data/a.parquet", {1: 1, 2: 2})
    write_file(tmp_path / "data/b.parquet", {3: 3, 4: 4})
    return tmp_path / "data"


@pytest.fixture
def index(directory, tmp_path):
    return Index.build(directory, tmp_path / "index", on="value")


@pytest.mark.parametrize(
    ("replace", "expected"),
    [
        ("file", [(1, 1), (2, 2), (3, 30), (5, 50)]),
        ("id", [(1, 1), (2, 2), (4, 4), (3, 30), (5, 50)]),
        ("none", [(1, 1), (2, 2), (3, 3), (4, 4), (3, 30), (5, 50)]),
    ],
)
def test_a_changed_file_is_rejected_until_replace_is_given(index, directory, replace, expected):
    write_file(directory / "b.parquet", {3: 30, 5: 50})
    (directory.parent / "link").symlink_to(directory)
    for path in (directory, directory / "../data/b.parquet", directory.parent / "link"):
        with pytest.raises(NetjoinError, match=rf'earlier version of .*b\.parquet.*replace="{replace}"'):
            index.add(path)
    assert index.add(directory, replace=replace) == range(4, 6)
    assert not index.add(directory) and not index.add(directory, replace=replace)
    assert read_live_rows(index) == expected


@pytest.mark.parametrize("replace", ["file", "id"])
def test_a_file_can_be_reverted(index, directory, replace):
    for values_by_id in ({3: 30, 4: 40}, {3: 3, 4: 4}):
        index.add(write_file(directory / "b.parquet", values_by_id), replace=replace)
    assert read_live_rows(index) == [(1, 1), (2, 2), (3, 3), (4, 4)]


@pytest.mark.parametrize("replace", ["file", "id"])
def test_a_rotated_file_keeps_its_rows_once(index, directory, replace):
    (directory / "b.parquet").rename(directory / "b.1.parquet")
    write_file(directory / "b.parquet", {5: 5})
    index.add(directory, replace=replace)
    assert not index.add(directory)
    assert read_live_rows(index) == [(1, 1), (2, 2), (3, 3), (4, 4), (5, 5)]


def test_an_emptied_file_loses_its_rows(index, directory):
    pq.write_table(create_table({1: 1})[:0], directory / "a.parquet")
    assert not index.add(directory, replace="file")
    assert read_live_rows(index) == [(3, 3), (4, 4)]


def test_a_change_is_detected_without_modification_times(tmp_path):
    os.utime(path := write_file(tmp_path / "a.csv", {1: 1}), (0, 0))
    index = Index.build(path, tmp_path / "index", on="value")
    os.utime(write_file(path, {1: 2}), (0, 0))
    with pytest.raises(NetjoinError, match="earlier version"):
        index.add(path)
    index.add(path, replace="file")
    assert read_live_rows(index) == [(1, 2)]


def test_replace_file_is_rejected_without_recorded_row_ranges(index, directory, tmp_path):
    catalog = json.loads((path := tmp_path / "index/netjoin-index.json").read_text())
    for record in catalog["segments"][0]["files"]:
        del record["rows"]
    path.write_text(json.dumps(catalog))
    write_file(directory / "b.parquet", {3: 30})
    with pytest.raises(NetjoinError, match="did not record which rows"):
        index.add(directory, replace="file")
    write_file(directory / "a.parquet", {1: 10})
    index.add(directory, replace="file")
    assert read_live_rows(index) == [(1, 10), (3, 30)]


def test_replace_id_ignores_null_ids_and_skipped_rows(index):
    index.add(create_table({None: 5, 9: 9}))
    index.add(create_table({None: 6, 1: float("nan"), 2: 20}), replace="id", on_invalid="skip")
    assert read_live_rows(index) == [(1, 1), (3, 3), (4, 4), (None, 5), (None, 6), (9, 9), (2, 20)]


def test_a_failed_replacement_removes_nothing(index, directory):
    write_file(directory / "b.parquet", {3: 30, 4: float("nan")})
    for replace in ("id", "file"):
        with pytest.raises(NetjoinError, match="NaN"):
            index.add(directory, replace=replace)
    assert read_live_rows(index) == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_replace_is_validated(index, tmp_path):
    with pytest.raises(NetjoinError, match="Choose one of: id, file, none"):
        index.add(create_table({1: 1}), replace=True)
    with pytest.raises(NetjoinError, match="to be files"):
        index.add(create_table({1: 1}), replace="file")
    with pytest.raises(NetjoinError, match="keeps an `id` column"):
        Index.build(pa.table({"x": [1.0]}), tmp_path / "other", on="x").add(pa.table({"x": [1.0]}), replace="id")


def test_the_add_command_has_a_replace_option(index, directory, capsys):
    write_file(directory / "a.parquet", {1: 10})
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["index", "add", index.path, str(directory)])
    assert "--replace file" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["index", "add", index.path, str(directory), "--replace", "file"])
    assert read_live_rows(index) == [(3, 3), (4, 4), (1, 10)]


def create_timestamp_table(unit, *years):
    times = pa.array([datetime(year, 1, 1) for year in years], pa.timestamp(unit))
    return pa.table({"value": [1.0] * len(years), "time": times})


@pytest.mark.parametrize("units", [("s", "ns"), ("ns", "ms"), ("s", "s")])
def test_a_by_timestamp_may_have_another_unit(tmp_path, units):
    index = Index.build(create_timestamp_table(units[0], 2020, 2021), tmp_path, on="value", by="time")
    index.add(create_timestamp_table(units[1], 2021, 2022))
    for unit in ("s", "us", "ns"):
        pairs = netjoin.join(create_timestamp_table(unit, 2022, 2021), index, radius=0).to_arrow()
        assert (pairs["left_row"].to_pylist(), pairs["right_row"].to_pylist()) == ([0, 1, 1], [3, 1, 2])


@pytest.mark.parametrize("option", ["by", "columns"])
def test_a_timestamp_that_the_finer_unit_cannot_represent_is_rejected(tmp_path, option):
    index = Index.build(create_timestamp_table("ms", 9999), tmp_path, on="value", **{option: "time"})
    with pytest.raises(NetjoinError, match=r"'time'.* Convert the new rows' column"):
        index.add(create_timestamp_table("ns", 2020))
    assert index.add(create_timestamp_table("ms", 2020)) == range(1, 2)


@pytest.mark.parametrize("rows", [range(10**11), range(10**30, 0, -1), itertools.count(), [10**30], [[1], [1, 2]]])
def test_remove_rejects_rows_out_of_range_without_expanding_them(index, rows):
    with pytest.raises(NetjoinError, match="from 0 to 3"):
        index.remove(rows)
    assert len(index) == 4
