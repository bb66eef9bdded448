"""Every input format gives the same rows, and invalid input gives an error that names the row, column or file."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from pathlib import Path

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.errors import InputError, OptionError
from netjoin.inputs import open_source, select_carried_columns
from support.reading import read_source

POINTS = np.arange(60, dtype=np.float32).reshape(20, 3)
SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def create_list_array(points):
    return pa.array(list(points))


def write_parquet(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


@pytest.fixture(params=["table", "parquet"])
def create_input(request, tmp_path):
    """Return a function that stores columns: in memory, or as a file of several row groups."""
    if request.param == "table":
        return lambda **columns: pa.table(columns)
    return lambda **columns: write_parquet(tmp_path / "input.parquet", row_group_size=4, **columns)


LAYOUTS = {
    "list": lambda: create_list_array(POINTS),
    "large list": lambda: create_list_array(POINTS).cast(pa.large_list(pa.float32())),
    "fixed-size list": lambda: pa.FixedSizeListArray.from_arrays(POINTS.ravel(), 3),
    "list view": lambda: pa.ListViewArray.from_arrays(range(57, -1, -3), [3] * 20, POINTS[::-1].ravel()),
    "tensor": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(POINTS),
    "spark": lambda: pa.array([{"type": 1, "values": row} for row in POINTS.tolist()], SPARK_VECTOR),
    "decimals": lambda: pa.array([[Decimal(value) for value in row] for row in POINTS.tolist()]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_vector_layout_gives_the_rows_of_its_slice(create_input, layout):
    source = open_source(create_input(name=list("abcdefghijklmnopqrs"), v=LAYOUTS[layout]()[1:]), "left", None)
    values, carried = read_source(source, ["name"])
    assert (source.on, source.row_count, source.dimensions) == (["v"], 19, 3)
    np.testing.assert_array_equal(values, POINTS[1:])
    assert "".join(carried["name"].to_pylist()) == "abcdefghijklmnopqrs"


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "int64", "bool"])
def test_elements_keep_their_stored_dtype(create_input, dtype):
    points = (POINTS % 7).astype(dtype)
    source = open_source(create_input(v=pa.FixedSizeListArray.from_arrays(points.ravel(), 3)), "left", None)
    np.testing.assert_array_equal(read_source(source)[0], points, strict=True)
    assert source.itemsize == (16 if dtype == "int64" else points.itemsize)  # large integers take two float64 values


def test_scalar_columns_form_a_vector_in_the_order_of_on(create_input):
    data = create_input(x=np.array([1, 2**24 + 1], np.int32), y=np.array([0.5, 1.5], np.float32))
    assert read_source(open_source(data, "left", ["y", "x"]))[0].tolist() == [[0.5, 1], [1.5, 2**24 + 1]]
    assert read_source(open_source(data, "left", "y"))[0].tolist() == [[0.5], [1.5]]


def create_dask_frame():
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(pd.DataFrame({"v": list(POINTS)}), npartitions=3)


IN_MEMORY = {
    "array": lambda: POINTS,
    "fortran array": lambda: np.asfortranarray(POINTS),
    "big-endian array": lambda: POINTS.astype(">f4"),
    "record batch": lambda: pa.record_batch({"v": create_list_array(POINTS)}),
    "chunked table": lambda: pa.table(
        {"v": pa.chunked_array(create_list_array(POINTS)[start:stop] for start, stop in [(0, 0), (0, 5), (5, 20)])}
    ),
    "pandas": lambda: pd.DataFrame({"v": list(POINTS)}),
    "pandas, mixed types": lambda: pd.DataFrame({"v": [*POINTS[:5].astype(np.int8), *POINTS[5:]]}),
    "polars": lambda: pl.DataFrame({"v": POINTS}),
    "lazy polars": lambda: pl.LazyFrame({"v": POINTS.tolist()}),
    "dask": create_dask_frame,
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_in_memory_inputs(name):
    source = open_source(IN_MEMORY[name](), "left", None)
    np.testing.assert_array_equal(read_source(source)[0], POINTS)
    assert (source.paths, source.stamp, source.always_carried) == ([], None, [])


def test_an_array_is_read_as_a_read_only_view():
    points = POINTS.copy()
    (batch,) = open_source(points, "left", None).split_into_pieces(100)[0].read_batches([], 100)
    assert np.shares_memory(batch.values, points)
    assert not batch.values.flags.writeable
    assert points.flags.writeable


def test_a_piece_of_a_table_pickles_only_its_own_rows():
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(np.zeros(800_000), 8)})
    assert len(pickle.dumps(open_source(table, "left", None).split_into_pieces(1000)[3])) < table.nbytes / 50


WRITERS = {
    "pandas.parquet": lambda path: pd.DataFrame({"v": list(POINTS)}).to_parquet(path),
    "polars.parquet": lambda path: pl.DataFrame({"v": POINTS}).write_parquet(path),
    "duckdb.parquet": lambda path: duckdb.from_arrow(pa.table({"v": create_list_array(POINTS)})).write_parquet(
        str(path)
    ),
    "numpy.npy": lambda path: np.save(path, POINTS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_written_by_other_libraries(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    source = open_source(path, "left", None)
    np.testing.assert_array_equal(read_source(source)[0], POINTS)
    assert source.stamp == [[str(path), path.stat().st_size, path.stat().st_mtime_ns]]


@pytest.mark.parametrize("on", ["features", "array"])
def test_a_hive_directory_of_dense_and_sparse_vectors_written_by_spark(on):
    values, carried = read_source(
        open_source(Path(__file__).parents[1] / "fixtures/spark/hive", "left", on), ["id", "g"]
    )
    assert values.tolist() == [[1, 2, 3, 4], [0, 5, 0, 6], [0, 0, 0, 0], [7, 0, 0, 0]]
    assert carried.to_pydict() == {"id": [0, 1, 2, 3], "g": ["01", "01", "1", None]}


def test_sparse_vectors_are_made_dense_a_batch_at_a_time(create_input):
    row_count = 400
    size = 50_000
    column = pa.array(
        [{"type": 0, "size": size, "indices": [row], "values": [1]} for row in range(row_count)], SPARK_VECTOR
    )
    data = create_input(v=column)
    tracemalloc.start()
    (piece,) = open_source(data, "left", None).split_into_pieces(row_count)
    assert [index for batch in piece.read_batches([], 4) for index in batch.values.argmax(axis=1)] == list(
        range(row_count)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < row_count * size * 8 / 10


def test_offsets_past_32_bits():
    """The zeros are never touched, so they take no memory."""
    elements = np.zeros(2**31 + 8, np.uint8)
    elements[-8:] = range(8)
    column = pa.FixedSizeListArray.from_arrays(elements, 4)[-2:]
    assert read_source(open_source(pa.table({"v": column}), "left", None))[0].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_files_with_different_column_types_are_refused(tmp_path):
    write_parquet(tmp_path / "0.parquet", v=[[1.0]])
    write_parquet(tmp_path / "1.parquet", v=[1.0])
    with pytest.raises(InputError, match=r"lists of numbers in .*0\.parquet but numbers in .*1\.parquet"):
        open_source(tmp_path, "left", "v")


def test_file_schemas_are_unified_and_hidden_files_are_skipped(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", v=pa.nulls(0), id=pa.nulls(0))
    write_parquet(
        tmp_path / "part-2.parquet", v=create_list_array(POINTS[:2]), id=pa.array([0, 1], pa.int8()), tag=[None, None]
    )
    write_parquet(tmp_path / "part-10.parquet", tag=["c"], id=[2**53 + 1], v=[[0.1, 0.2, 0.3]])
    for name in ("_SUCCESS", ".part-2.parquet.crc", "_temporary/0/part-3.parquet"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("not Parquet")
    source = open_source(tmp_path, "left", None)
    values, carried = read_source(source, ["id", "tag"])
    assert values.tolist() == [*POINTS[:2].tolist(), [0.1, 0.2, 0.3]]
    assert carried.to_pydict() == {"id": [0, 1, 2**53 + 1], "tag": [None, None, "c"]}
    assert (source.always_carried, source.paths) == (["id"], [str(tmp_path)])


def test_hive_keys_are_strings(tmp_path):
    for row, key in enumerate(["01", "1", "__HIVE_DEFAULT_PARTITION__", "a%2Fb"]):
        write_parquet(tmp_path / f"g={key}" / "part.parquet", v=[[float(row)]])
    values, carried = read_source(open_source(tmp_path, "left", None), ["g"])
    assert dict(zip(values[:, 0], carried["g"].to_pylist(), strict=True)) == {0: "01", 1: "1", 2: None, 3: "a/b"}


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("a/*.parquet", [1, 2]),
        ("**/*.parquet", [1, 2, 3, 4]),
        ("?", [1, 2, 3]),
        ("b[1]", [4]),
        (["a/10.parquet", "a/9.parquet"], [2, 1]),
        ("file://{root}/a/9.parquet", [1]),
        ("fsspec+local://{root}/a/*.parquet", [1, 2]),
    ],
)
def test_globs_lists_and_uris(tmp_path, monkeypatch, location, expected):
    for value, name in enumerate(["a/9", "a/10", "a/deep/0", "b[1]/0"], start=1):
        write_parquet(tmp_path / f"{name}.parquet", v=[[value]])
    monkeypatch.chdir(tmp_path)
    source = open_source(location.format(root=tmp_path) if isinstance(location, str) else location, "left", None)
    monkeypatch.chdir("/")
    assert read_source(source)[0][:, 0].tolist() == expected
    assert read_source(open_source(source.paths, "left", None))[0][:, 0].tolist() == expected


def test_pieces_end_at_row_groups_and_batches_span_them(tmp_path):
    for part in range(5):
        write_parquet(
            tmp_path / f"{part}.parquet", row_group_size=2, v=create_list_array(POINTS[4 * part : 4 * part + 4])
        )
    write_parquet(tmp_path / "5.parquet", v=create_list_array(POINTS))
    pieces = open_source(tmp_path, "left", None).split_into_pieces(10)
    assert [piece.row_count for piece in pieces] == [10, 10, 20]
    assert [len(batch.values) for batch in pieces[1].read_batches([], 7)] == [7, 3]


def test_a_large_row_group_is_streamed(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(4_000_000), 100)
    (piece,) = open_source(write_parquet(tmp_path / "big.parquet", v=vectors), "left", None).split_into_pieces(1000)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in piece.read_batches([], 1000)) - before < vectors.nbytes / 3


def test_reading_parquet_imports_no_heavy_library(tmp_path):
    path = write_parquet(tmp_path / "input.parquet", v=create_list_array(POINTS), id=range(20))
    script = (
        "import sys; from netjoin.inputs import open_source; import netjoin.output.result;"
        "list(open_source(sys.argv[1], 'left', None).split_into_pieces(9)[0].read_batches(['id'], 7));"
        "print(*{'pandas', 'polars', 'distributed', 'scipy.sparse', 'tqdm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == ""


@pytest.mark.parametrize("through_parquet", [False, True])
@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(3), {}),
        (pd.RangeIndex(10, 16, 2), {"index": [10, 12, 14]}),
        (pd.Index([2, 0, 1]), {"index": [2, 0, 1]}),
        (pd.RangeIndex(3, name="id"), {"id": [0, 1, 2]}),
        (pd.Index(list("abc"), name="key"), {"key": list("abc")}),
        (pd.MultiIndex.from_arrays([list("aab"), [1, 2, 1]], names=["g", None]), {"g": [*"aab"], "level_1": [1, 2, 1]}),
    ],
)
def test_a_pandas_index_is_carried_unless_it_is_the_default(tmp_path, index, expected, through_parquet):
    data = pd.DataFrame({"v": list(POINTS[:3])}, index=index)
    if through_parquet:
        data.to_parquet(tmp_path / "input.parquet")
    source = open_source(tmp_path if through_parquet else data, "left", None)
    assert read_source(source, source.always_carried, piece_rows=2, batch_rows=1)[1].to_pydict() == expected


def test_a_frame_written_in_slices_keeps_its_index(tmp_path):
    frame = pd.DataFrame({"v": list(POINTS)})
    for start in (0, 10):
        frame[start : start + 10].to_parquet(tmp_path / f"{start}.parquet", row_group_size=4)
    assert read_source(open_source(tmp_path, "left", None), ["index"])[1]["index"].to_pylist() == list(range(20))


@pytest.mark.parametrize("row", [0, 13])
@pytest.mark.parametrize(
    ("invalid", "message"), [(None, "is null"), ([1.0, None, 3.0], "holds a null"), ([], "is an empty")]
)
def test_an_invalid_row_is_named(create_input, row, invalid, message):
    rows = POINTS.tolist()
    rows[row] = invalid
    with pytest.raises(InputError, match=f"right input, row {row}: column 'v' {message}.*on_invalid"):
        netjoin.join(POINTS, create_input(v=rows))


@pytest.mark.parametrize("batch_rows", [1, 3, 100])
def test_invalid_rows_are_zeroed_and_listed_even_at_the_start(create_input, batch_rows):
    invalid = {0: [9.0], 1: None, 6: [1.0, None, 3.0], 7: [], 19: [1.0] * 4}
    source = open_source(
        create_input(v=[invalid.get(row, values) for row, values in enumerate(POINTS.tolist())]), "left", None
    )
    batches = [batch for piece in source.split_into_pieces(7) for batch in piece.read_batches([], batch_rows)]
    assert {batch.first_row + row: message for batch in batches for row, message in batch.rejected} == {
        0: "column 'v' has 1 values, not 3",
        1: "column 'v' is null or NaN",
        6: "column 'v' holds a null or NaN",
        7: "column 'v' is an empty list",
        19: "column 'v' has 4 values, not 3",
    }
    expected = POINTS * ~np.isin(np.arange(20), list(invalid))[:, None]
    np.testing.assert_array_equal(np.concatenate([batch.values for batch in batches]), expected)


def test_an_all_null_first_file_does_not_affect_inference(tmp_path):
    write_parquet(tmp_path / "0.parquet", v=pa.nulls(100))
    write_parquet(tmp_path / "1.parquet", v=create_list_array(POINTS))
    (batch,) = open_source(tmp_path, "left", None).split_into_pieces(1000)[0].read_batches([], 1000)
    assert [row for row, _ in batch.rejected] == list(range(100))
    np.testing.assert_array_equal(batch.values[100:], POINTS, strict=True)


def test_ragged_rows_are_found_even_if_their_lengths_cancel_out(create_input):
    with pytest.raises(InputError, match=r"row 1: column 'v' has 1 values, not 2"):
        netjoin.join(create_input(v=[[1, 2], [3], [4, 5, 6]]))


def test_rows_are_numbered_across_files(tmp_path):
    write_parquet(tmp_path / "0.parquet", v=create_list_array(POINTS))
    write_parquet(tmp_path / "1.parquet", v=create_list_array(POINTS[:, :2]))
    with pytest.raises(InputError, match="row 20: column 'v' has 2 values"):
        netjoin.join(tmp_path)


@pytest.mark.parametrize(
    ("columns", "on", "message"),
    [
        ({"a": [[1.0]], "b": [[2.0]]}, None, "several vector columns.*a, b"),
        ({"x": [1.0], "name": ["a"]}, None, r"no column of lists.*x \(double\)"),
        ({"v": [[1.0]]}, "w", "no column 'w'.*left.*one of: v"),
        ({"v": ["[3, 4]"]}, "v", "'v'.*left.*holds string"),
        ({"v": [[1.0]], "x": [1.0]}, ["v", "x"], "'v'.*lists of numbers, not scalars"),
        ({"x": [1.0, 2.0], "y": [1.0, None]}, ["x", "y"], "row 1: column 'y' is null"),
        ({"v": pa.array([{"type": 0, "size": 3, "indices": [3], "values": [2]}], SPARK_VECTOR)}, None, "0.*indices"),
    ],
)
def test_columns_that_cannot_be_joined(create_input, columns, on, message):
    with pytest.raises(InputError, match=message):
        netjoin.join(create_input(**columns), on=on)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(3), r"shape \(3,\)"),
        (np.zeros((2, 2), complex), "holds complex128"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 4), "row 1: a value is masked"),
        ({"v": [[1.0]]}, "of type dict"),
        ([], "is empty"),
        ("missing.parquet", "missing.parquet does not exist"),
        ("missing/*.parquet", "matches no files"),
        (pd.DataFrame([[1, 2]], columns=["v", "v"]), "2 columns named 'v'"),
        (pd.DataFrame({"v": [[1.0], "text"]}), "'v' of the left input cannot be joined"),
    ],
)
def test_inputs_that_cannot_be_joined(data, message):
    with pytest.raises(InputError, match=message):
        netjoin.join(data, on="v")


@pytest.mark.parametrize("name", ["notes.txt", "matrix.npy"])
def test_a_file_of_another_format_is_named(tmp_path, name):
    (tmp_path / name).write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=f"Cannot read the left input's file .*{name}"):
        open_source(tmp_path, "left", None)


def test_any_arrow_stream_is_an_input():
    relation = duckdb.sql("select [range, 2]::float[2] as v from range(2)")
    assert read_source(open_source(relation, "left", None))[0].tolist() == [[0, 2], [1, 2]]


def test_excluded_files_are_not_opened(tmp_path):
    write_parquet(tmp_path / "0.parquet", v=create_list_array(POINTS))
    (tmp_path / "1.parquet").write_text("damaged")
    assert open_source(tmp_path, "left", None, file_filter=lambda file: file.size > 7).row_count == len(POINTS)
    with pytest.raises(InputError, match="No file of the left input"):
        open_source(tmp_path, "left", None, file_filter=lambda file: False)


def test_a_corrupt_page_is_detected(tmp_path):
    path = tmp_path / "input.parquet"
    pq.write_table(pa.table({"v": create_list_array(POINTS)}), path, 10, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(np.float32(47).tobytes(), np.float32(-1).tobytes()))
    with pytest.raises(InputError, match=r"Cannot read .*input\.parquet"):
        read_source(open_source(path, "left", None))


@pytest.mark.parametrize("batches_before", [0, 1])
def test_a_file_modified_during_the_job_is_detected(tmp_path, batches_before):
    path = write_parquet(tmp_path / "input.parquet", v=create_list_array(POINTS))
    batches = open_source(path, "left", None).split_into_pieces(20)[0].read_batches([], 10)
    for _ in range(batches_before):
        next(batches)
    os.utime(path, ns=(0, 0))
    with pytest.raises(InputError, match=r"input\.parquet was changed"):
        list(batches)


@pytest.mark.parametrize(
    ("arrow_type", "dimensions"), [(pa.list_(pa.float32(), 5), 5), (pa.list_(pa.float32()), None), (pa.null(), None)]
)
def test_an_empty_input_has_the_dimensions_that_its_type_gives(create_input, arrow_type, dimensions):
    source = open_source(create_input(v=pa.array([], arrow_type)), "left", None)
    assert (source.row_count, source.dimensions, source.split_into_pieces(10)) == (0, dimensions, [])


@pytest.fixture
def sides():
    left = open_source(pa.table({"v": [[1.0]], "id": [1], "a": [1], "both": [1]}), "left", None)
    return left, open_source(pa.table({"v": [[1.0]], "b": [1], "both": [1]}), "right", None)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (None, (["id"], [])),
        ("b", (["id"], ["b"])),
        (["both", "a", "id", "a"], (["id", "both", "a"], ["both"])),
        ({"right": ["both"]}, (["id"], ["both"])),
        ("all", (["id", "v", "a", "both"], ["v", "b", "both"])),
    ],
)
def test_the_columns_option(sides, columns, expected):
    assert select_carried_columns(columns, *sides) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["c"], "Neither input has a column 'c'"), ({"right": "a"}, "right input has no column 'a'"), ({"x": []}, "'x'")],
)
def test_the_columns_option_refuses_missing_columns(sides, columns, message):
    with pytest.raises((InputError, OptionError), match=message):
        select_carried_columns(columns, *sides)


def test_a_column_named_row_would_collide():
    source = open_source(pa.table({"v": [[1.0]], "row": [1]}), "left", None)
    with pytest.raises(OptionError, match="collide with the output's own left_row"):
        select_carried_columns("all", source, source)


def test_an_uncarriable_column_is_an_error_only_when_requested(tmp_path):
    write_parquet(tmp_path / "0.parquet", v=[[1.0]], partial=[1], mixed=[1])
    write_parquet(tmp_path / "1.parquet", v=[[2.0]], mixed=["a"])
    files = open_source(tmp_path, "left", None)
    frame = open_source(pd.DataFrame({"v": [[1.0]], "thing": [object()]}), "right", None)
    assert select_carried_columns(None, files, frame) == ([], [])
    for name, reason in [("partial", r"missing from .*1\.parquet"), ("mixed", "disagree"), ("thing", "Arrow cannot")]:
        with pytest.raises(InputError, match=f"'{name}'.*cannot be carried.*{reason}"):
            select_carried_columns([name], files, frame)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("month > 9", [3]), ([("month", "==", 9)], [1, 2]), ("month == 9", [1, 2]), ([("month", "not in", [2, 9])], [3])],
)
def test_a_numeric_filter_compares_hive_keys_by_value(tmp_path, condition, expected):
    for month in ("2", "09", "9", "10", "__HIVE_DEFAULT_PARTITION__"):
        write_parquet(tmp_path / f"month={month}" / "part.parquet", v=[[1.0]])
    result = netjoin.join(tmp_path, POINTS[:, :1], filters={"left": condition})
    assert result.to_arrow()["left_row"].to_pylist() == expected
    assert netjoin.audit(result)["rows"] == len(expected)


def test_unusual_column_names_and_types_in_frames(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1.0], 7: 1, "bin": pd.cut([0, 1], 2), "empty": [{}, {}]})
    result = netjoin.join(frame, on=frame.columns[:1], by=7, columns=frame.columns[2:])
    assert pickle.loads(pickle.dumps(result)).to_pandas()["left_bin"].tolist() == frame["bin"].tolist()
    with pytest.raises(InputError, match=r"Parquet cannot hold.*left_empty"):
        netjoin.join(frame, on="x", columns="all", out=tmp_path / "out")
    wide = pl.DataFrame({"x": [0.0, 1.0], "n": pl.Series([1, 2], dtype=pl.Int128)})
    assert len(netjoin.join(wide, on="x")) == 2


def test_a_run_of_long_rows_is_read_in_smaller_batches(tmp_path):
    texts = ["short"] * 20_000 + ["long" * 1000] * 500 + [None, "short"] * 50
    pq.write_table(pa.table({"text": texts, "id": range(len(texts))}), tmp_path / "texts")
    (piece,) = open_source(tmp_path / "texts", "left", ["text"], "text").split_into_pieces(10**6)
    batches = list(piece.read_batches(["id"], 3000))
    assert max(len(batch.values.items) for batch in batches) <= piece.compute_max_items(3000) < 500 * 4000 / 2
    assert [length for batch in batches for length in batch.values.lengths] == [len(text or "") for text in texts]
    assert all(batch.carried["id"][0].as_py() == batch.first_row for batch in batches)
    assert [batch.first_row + row for batch in batches for row, _ in batch.rejected] == [*range(20_500, 20_600, 2)]
