"""Rows are measured, and inputs are read, by the bytes that they hold once decoded."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from netjoin.common.row_bytes import compute_row_bytes, split_by_bytes
from netjoin.inputs import open_source

TEXT = ["skipped by the slice", "x" * 1000, None, "", "y" * 3000, "x" * 1000]
LISTS = [None if text is None else [text[:500], text[500:]] for text in TEXT]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.binary(), pa.string_view(), pa.json_()]


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array(TEXT, arrow_type) for arrow_type in TEXT_TYPES),
        pa.array(TEXT).dictionary_encode(),
        pa.array([{"number": 1, "text": text} for text in TEXT]),
        pa.array([[("key", text)] for text in TEXT], pa.map_(pa.string(), pa.string())),
        pa.array([list((text or "").encode()) for text in TEXT], pa.large_list(pa.uint8())),
        *(pa.array(LISTS, create(pa.string())) for create in (pa.list_, pa.large_list, pa.list_view)),
        pa.array(LISTS, pa.list_(pa.string(), 2)),
        pa.array(LISTS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
    ],
    ids=lambda array: str(array.type),
)
def test_row_bytes_of_a_slice_are_those_of_its_values(array):
    overhead = compute_row_bytes([pa.chunked_array([array[1:3], array[3:]])], 5) - [1000, 0, 0, 3000, 1000]
    np.testing.assert_array_less(-1, overhead)
    np.testing.assert_array_less(overhead, 40)


def test_a_row_larger_than_the_limit_gets_its_own_slice():
    parts = split_by_bytes(np.array([4, 6, 1, 50, 0, 10]), 10)
    assert [(part.start, part.stop) for part in parts] == [(0, 2), (2, 3), (3, 4), (4, 6)]


def create_column(layout):
    """Return 2,000 nulls, then 20 MB of values."""
    distinct = [f"{index:020000d}" for index in range(1000)]
    values = [None] * 2000 + (["z" * 200_000] * 100 + [None] * 900 if "repeated" in layout else distinct)
    column = pa.array([{"pages": [value]} for value in values] if "nested" in layout else values)
    return column.dictionary_encode() if "categorical" in layout else column


@pytest.mark.parametrize("layout", ["distinct", "nested", "repeated", "nested repeated", "categorical repeated"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_batches_stay_within_max_bytes_after_a_null_prefix(tmp_path, layout, in_memory):
    labels = pa.array([f"label {row // 7}" for row in range(3000)]).dictionary_encode()
    table = pa.table({"x": np.arange(3000.0), "text": create_column(layout), "label": labels})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=2500, write_batch_size=8, data_page_size=1 << 17)
    (piece,) = open_source(table if in_memory else tmp_path / "rows.parquet", "left", ["x"]).split_into_pieces(9999)
    baseline = pa.total_allocated_bytes()
    row = 0
    for batch in replace(piece, max_bytes=1 << 20).read_batches(["text", "label"], 3000):
        assert pa.total_allocated_bytes() - baseline < 9e6
        assert compute_row_bytes(batch.carried.columns, len(batch.values)).sum() <= 1 << 20
        expected = table.slice(row, len(batch.values))
        assert batch.first_row == row and batch.values.ravel().tolist() == expected["x"].to_pylist()
        assert batch.carried.to_pylist() == expected.drop_columns("x").to_pylist()
        row += len(batch.values)
    assert row == 3000
