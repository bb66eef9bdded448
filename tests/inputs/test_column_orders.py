"""Filters, `where` and `keep` order hive keys, categories and text by value; and frames' own types."""

import datetime as dt
import subprocess
import sys
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.errors import InputError, NetjoinError, OptionError, OutputError
from netjoin.inputs import open_source, parse_filters
from netjoin.inputs.filters import restore_filters
from netjoin.request import request

LEVELS = ["low", "medium", "high"]
VALUES = ["medium", "high", "low", None]


def select_rows(data, condition):
    source = open_source(data, "left", "x")
    row_filter = parse_filters({"left": condition}, source, source)[0]
    restored = parse_filters(restore_filters({"left": row_filter.spec}, source, source), source, source)[0]
    table = pa.concat_tables(
        batch.carried for piece in source.split_into_pieces(99) for batch in piece.read_batches(row_filter.columns, 99)
    )
    assert restored.compute_mask(table).tolist() == row_filter.compute_mask(table).tolist()
    return np.flatnonzero(row_filter.compute_mask(table)).tolist()


def find_kept_row(data, keep):
    result = netjoin.dedup(data, 1, on="x", keep=keep)
    assert netjoin.audit(result)["passed"]
    (row,) = set(result.to_arrow()["group"].to_pylist())
    return row


def find_pairs(left, right=None, **options):
    result = netjoin.join(left, right, on="x", radius=1, **options)
    assert netjoin.audit(result)["passed"]
    return sorted(zip(*(result.to_arrow()[name].to_pylist() for name in ("left_row", "right_row")), strict=True))


def write_hive(root, keys, name="g"):
    for key in keys:
        (root / f"{name}={key}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [0.0]}), root / f"{name}={key}" / "part.parquet")
    return root


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("g == 9", [1]),
        ("g == 09", [1]),
        ("g != 9", [0, 2]),
        ("g in 2, 9", [0, 1]),
        ("g not in 2, 9", [2]),
        ("g > 2", [1, 2]),
        ("g >= 8.5", [1, 2]),
        ("g == 7", []),
        ([("g", "==", 9)], [1]),
        ([("g", "==", "9")], [1]),
        ([("g", "<", "10")], [0, 1]),
        ([("g", "<", 9.5)], [0, 1]),
        ([("g", "in", np.array([9, 10]))], [1, 2]),
    ],
)
def test_integer_hive_keys_in_filters(tmp_path, condition, expected):
    assert select_rows(write_hive(tmp_path, ["2", "09", "10", "__HIVE_DEFAULT_PARTITION__"]), condition) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("g >= 2025-01-01", [1]),
        ("g >= 2026-01-01T00:00:00", [1]),
        ("g >= 2025", [1]),
        ([("g", "==", dt.date(2024, 1, 1))], [0]),
        ([("g", ">", dt.datetime(2024, 1, 1, 12))], [1]),
    ],
)
def test_date_hive_keys_in_filters(tmp_path, condition, expected):
    assert select_rows(write_hive(tmp_path, ["2024-01-01", "2026-01-01"]), condition) == expected


def test_equal_numbers_remain_distinct_keys(tmp_path):
    write_hive(tmp_path, ["01", "1"])
    assert [select_rows(tmp_path, condition) for condition in ("g == 1", "g == 01", "g == '1'")] == [[0, 1], [0], [1]]
    assert find_pairs(tmp_path, by="g") == find_pairs(tmp_path, where="g < g") == []
    assert find_pairs(tmp_path, where="g != g") == [(0, 1), (1, 0)]


@pytest.mark.parametrize(("keys", "value"), [(["9", "10"], 9), (["2024-01-01", "2026-01-01"], dt.date(2025, 1, 1))])
def test_hive_keys_in_where_and_keep(tmp_path, keys, value):
    write_hive(tmp_path, keys)
    assert (find_kept_row(tmp_path, ("max", "g")), find_kept_row(tmp_path, ("min", "g"))) == (1, 0)
    assert find_pairs(tmp_path, where="g > g") == [(1, 0)]
    for stored in (value, str(value)):
        assert find_pairs(tmp_path, pa.table({"x": [0.0], "g": [stored]}), where="g > g") == [(1, 0)]


def test_an_index_keeps_the_order_of_hive_keys(tmp_path):
    index = netjoin.Index.build(write_hive(tmp_path / "a", ["9"]), tmp_path / "index", on="x", columns=["g"])
    index.add(write_hive(tmp_path / "b", ["10"]))
    query = pa.table({"x": [0.0], "g": [9]})
    assert find_pairs(query, index, where="g < g") == find_pairs(query, index, filters={"right": "g > 9"}) == [(0, 1)]


@pytest.fixture(params=["pandas", "polars", "duckdb", "pandas parquet", "polars parquet"])
def categorical(request, tmp_path):
    if request.param.startswith("polars"):
        frame = pl.DataFrame({"x": [0.0] * 4, "g": pl.Series(VALUES, dtype=pl.Enum(LEVELS))})
        frame.write_parquet(tmp_path / "a.parquet", row_group_size=1)
    else:
        frame = pd.DataFrame({"x": 0.0, "g": pd.Categorical(VALUES, LEVELS, ordered=True)})
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=1)
    if request.param == "duckdb":
        return duckdb.connect().from_df(frame)
    return tmp_path if "parquet" in request.param else frame


def test_ordered_categories(categorical):
    assert select_rows(categorical, [("g", ">=", "medium")]) == select_rows(categorical, "g > low") == [0, 1]
    assert (find_kept_row(categorical, ("max", "g")), find_kept_row(categorical, ("min", "g"))) == (1, 2)
    assert find_pairs(categorical, where="g > g") == [(0, 2), (1, 0), (1, 2)]
    assert find_pairs(categorical, pa.table({"x": [0.0], "g": ["medium"]}), where="g < g") == [(2, 0)]
    with pytest.raises(OptionError, match="'low', 'medium', 'high'"):
        select_rows(categorical, "g > middle")


@pytest.mark.parametrize(
    ("column", "bound"),
    [(pd.Categorical([2, 1, 3], [3, 2, 1], ordered=True), 2), (pd.cut([5, 50, 1], [0, 2, 10, 99]), pd.Interval(2, 10))],
)
def test_ordered_categories_that_are_not_text(column, bound):
    frame = pd.DataFrame({"x": 0.0, "g": column})
    assert select_rows(frame, [("g", ">=", bound)]) == [0, 1]
    assert select_rows(frame, [("g", "==", bound)]) == [0]
    assert find_kept_row(frame, ("max", "g")) == 1
    assert find_pairs(frame, where="g > g") == [(0, 2), (1, 0), (1, 2)]


def test_an_unknown_order_of_categories_is_refused(tmp_path):
    frames = [
        pd.DataFrame({"x": 0.0, "g": pd.Categorical(LEVELS, order, ordered=True)}) for order in (LEVELS, LEVELS[::-1])
    ]
    with pytest.raises(InputError, match="differs between files or sides"):
        find_pairs(*frames, where="g > g")
    frames[1].to_parquet(tmp_path / "a.parquet", use_dictionary=False)
    with pytest.raises(InputError, match="is not stored"):
        select_rows(tmp_path, "g > low")
    assert select_rows(tmp_path, "g == low") == [0]
    with pytest.raises(InputError, match="'other', which is not among"):
        find_pairs(frames[0], pa.table({"x": [0.0], "g": ["other"]}), where="g > g")


TEXTS = pa.table({"x": [0.0] * 5, "g": [None, "2024-01-01", "2026-01-01", "2025-01-01 noon", "2025"]})


@pytest.mark.parametrize(("order", "expected"), [("max", 2), ("min", 1), ("longest", 3), ("shortest", 4)])
def test_text_in_keep(order, expected):
    assert find_kept_row(TEXTS, (order, "g")) == expected


def test_length_needs_text():
    with pytest.raises(OptionError, match="not text"):
        find_kept_row(TEXTS, ("longest", "x"))


def test_max_of_text_in_a_result_of_version_0_3_is_length(tmp_path, monkeypatch):
    to_spec = request.Request.to_spec

    def describe_as_version_0_3(self):
        options = {name: value for name, value in to_spec(self).items() if name != "keep_order"}
        return options | {"dedup": ["max", "g", "greedy"]}

    with monkeypatch.context() as patch:
        patch.setattr(request.Request, "to_spec", describe_as_version_0_3)
        netjoin.dedup(TEXTS, 1, on="x", keep=("longest", "g"), out=tmp_path)
    assert netjoin.audit(tmp_path, left=TEXTS)["passed"]
    with pytest.raises(OutputError, match="differs in: keep_order"):
        netjoin.dedup(TEXTS, 1, on="x", keep=("max", "g"), out=tmp_path)


def test_polars_objects_are_their_values():
    ids = [uuid.UUID(int=value) for value in (1, 2, 1)]
    frame = pl.DataFrame({"x": [0.0] * 3, "id": pl.Series(ids, dtype=pl.Object)})
    assert netjoin.join(frame, on="x", by="id").to_arrow()["right_id"].to_pylist() == [ids[0]] * 2
    with pytest.raises(InputError, match="cannot be carried"):
        netjoin.join(frame.with_columns(id=pl.Series([object()] * 3, dtype=pl.Object)), on="x")


def test_periods():
    frame = pd.DataFrame({"x": 0.0, "g": pd.period_range("2024-01", periods=3, freq="M")})
    assert select_rows(frame, "g >= 2024-02") == select_rows(frame, [("g", ">", pd.Period("2024-01"))]) == [1, 2]
    assert find_kept_row(frame, ("max", "g")) == 2
    assert netjoin.join(frame, on="x", columns="g").to_pandas()["left_g"].tolist() == frame["g"].tolist()
    for options in ({"on": "g"}, {"on": "x", "filters": {"left": [("g", ">", 648)]}}):
        with pytest.raises(NetjoinError, match="periods of frequency M"):
            netjoin.join(frame, **options)
    with pytest.raises(InputError, match="same frequency"):
        find_pairs(frame, frame.assign(g=frame["g"].dt.asfreq("D")), by="g")


@pytest.mark.parametrize(
    "values",
    [
        [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 5)],
        [dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
        [2**53 + 1, 0.5],
        [pd.Period("2024-01"), pd.Period("2024-01-01")],
    ],
)
def test_objects_that_no_type_holds_are_refused(values):
    with pytest.raises(InputError, match="cannot use column 'g'"):
        find_pairs(pd.DataFrame({"x": 0.0, "g": pd.Series(values, dtype=object)}), by="g")


def test_big_endian_and_sparse_columns():
    values = np.array([0, 1, 5], ">f8")
    columns = {"x": values, "v": [*values[:, None]], "s": pd.arrays.SparseArray([0, 1, 5])}
    frame = pd.DataFrame(columns | {"id": values.astype(">i4"), "t": values.astype(">i8").view(">M8[s]")}, values)
    for on in ("x", "v", "s", "t"):
        actual = netjoin.join(frame, on=on).to_arrow()
        assert (actual["distance"].to_pylist(), actual["right_id"].to_pylist()) == ([1, 1, 4], [1, 0, 1])


def test_periods_in_processes_that_have_not_imported_pandas(tmp_path):
    pd.DataFrame({"x": 0.0, "g": pd.period_range("2024-01", periods=2, freq="M")}).to_parquet(tmp_path / "a.parquet")
    join = "netjoin.join('a.parquet', on='x', columns='g', filters={'left': 'g > 2024-01'}, out='out')"
    for code in (join, "assert str(netjoin.open('out').to_pandas()['left_g'].item()) == '2024-02'"):
        subprocess.run([sys.executable, "-c", f"import netjoin; {code}"], cwd=tmp_path, check=True)
