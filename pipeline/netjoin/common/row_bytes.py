"""The decoded size of each row of an Arrow column, computed without decoding it."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array

_OFFSET_BYTES = 8
_VIEW_BYTES = 16


def get_fixed_width(arrow_type: pa.DataType) -> int | None:
    """Return the size in bytes of a value of `arrow_type`, or None if values differ in size."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return get_fixed_width(arrow_type.storage_type)
    if pa.types.is_null(arrow_type):
        return 0
    if pa.types.is_fixed_size_list(arrow_type):
        width = get_fixed_width(arrow_type.value_type)
        return None if width is None else width * arrow_type.list_size
    if pa.types.is_struct(arrow_type):
        widths = [get_fixed_width(field.type) for field in arrow_type]
        return None if None in widths else sum(filter(None, widths))
    if (
        pa.types.is_primitive(arrow_type)
        or pa.types.is_fixed_size_binary(arrow_type)
        or pa.types.is_decimal(arrow_type)
    ):
        return int(-(-arrow_type.bit_width // 8))
    return None


def compute_row_bytes(columns: Iterable[pa.Array | pa.ChunkedArray], row_count: int) -> Array:
    """Return the size of each row, int64 (row_count,). A dictionary value counts for each row that refers to it."""
    row_bytes = np.zeros(row_count, np.int64)
    fixed_bytes = 0
    for column in columns:
        if (width := get_fixed_width(column.type)) is not None:
            fixed_bytes += width
            continue
        start = 0
        for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            if len(array):
                row_bytes[start : start + len(array)] += _compute_value_bytes(array)
                start += len(array)
    row_bytes += fixed_bytes
    return row_bytes


def split_by_bytes(row_bytes: Array, max_bytes: float) -> Iterator[slice]:
    """Yield consecutive slices of at most `max_bytes` each. A larger row gets a slice of its own."""
    ends = np.cumsum(row_bytes)
    start = 0
    while start < len(ends):
        limit = int(ends[start] - row_bytes[start] + min(max_bytes, ends[-1]))
        stop = max(int(np.searchsorted(ends, limit, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def _read_integers(array: pa.Array, buffer_index: int, dtype: type, count: int, stride: int = 1) -> Array:
    """Return the first of every `stride` integers in a buffer, for `count` values from the array's offset."""
    values: Array = np.frombuffer(array.buffers()[buffer_index], dtype, (array.offset + count) * stride)
    return values[array.offset * stride :: stride]


def _zero_nulls(array: pa.Array, values: Array) -> Array:
    """Return `values` with 0 for each null of `array`, whose slot may hold any value."""
    if not array.null_count:
        return values
    validity = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return np.where(validity[array.offset : array.offset + len(array)], values, 0)


def _sum_ranges(values: pa.Array, starts: Array, stops: Array) -> Array:
    """Return the size in bytes of each `values[start:stop]`."""
    if (width := get_fixed_width(values.type)) is not None:
        return np.asarray((stops - starts).astype(np.int64) * width)
    first = int(starts.min())
    count = int(stops.max()) - first
    ends = np.append(0, np.cumsum(compute_row_bytes([values.slice(first, count)], count)))
    return np.asarray(ends[stops - first] - ends[starts - first])


def _compute_value_bytes(array: pa.Array) -> Array:
    """Return the size in bytes of each value of a non-empty, variable-width array."""
    arrow_type = array.type
    count = len(array)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _compute_value_bytes(array.storage)
    if pa.types.is_dictionary(arrow_type):
        value_bytes = np.append(compute_row_bytes([array.dictionary], len(array.dictionary)), 0)
        indices = _read_integers(array, 1, arrow_type.index_type.to_pandas_dtype(), count)
        return np.maximum(_zero_nulls(array, value_bytes.take(indices.astype(np.int64), mode="clip")), _OFFSET_BYTES)
    if pa.types.is_struct(arrow_type):
        return compute_row_bytes(map(array.field, range(arrow_type.num_fields)), count)
    if pa.types.is_string_view(arrow_type) or pa.types.is_binary_view(arrow_type):
        return _zero_nulls(array, _read_integers(array, 1, np.int32, count, stride=4)) + _VIEW_BYTES
    if pa.types.is_fixed_size_list(arrow_type):
        starts = np.arange(array.offset, array.offset + count) * arrow_type.list_size
        return _sum_ranges(array.values, starts, starts + arrow_type.list_size)
    dtype = np.int64 if str(arrow_type).startswith("large_") else np.int32
    if pa.types.is_list_view(arrow_type) or pa.types.is_large_list_view(arrow_type):
        starts, sizes = (_zero_nulls(array, _read_integers(array, index, dtype, count)) for index in (1, 2))
        return _sum_ranges(array.values, starts, starts + sizes) + _VIEW_BYTES
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_map(arrow_type):
        offsets = _read_integers(array, 1, dtype, count + 1)
        return _sum_ranges(array.values, offsets[:-1], offsets[1:]) + _OFFSET_BYTES
    if arrow_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return np.diff(_read_integers(array, 1, dtype, count + 1)) + _OFFSET_BYTES
    return np.full(count, array.nbytes // count + 1)  # unions and run-end encoding, which Parquet cannot store
