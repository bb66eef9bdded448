"""A type-erased matrix, so that kernels are compiled once and not once for each stored dtype."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from netjoin_workers.jit import Array, internal_jit, make_read_only
from netjoin_workers.jit.intrinsics import get_element_pointer, get_row_pointer, intrinsic, unpack_arguments


class ByteMatrix(NamedTuple):
    """A C-contiguous matrix viewed as bytes. `itemsize` identifies its dtype: uint8, int16, float32 or float64."""

    raw_bytes: Array  # uint8 (row_count, column_count * itemsize)
    itemsize: int

    @classmethod
    def from_array(cls, values: Array) -> ByteMatrix:
        return cls(make_read_only(values).view(np.uint8), values.itemsize)


@intrinsic
def load_value(_context: Any, raw_bytes: Any, row: Any, column: Any, dtype: Any) -> Any:
    """Load `matrix[row, column]` from the uint8 view `raw_bytes` of a matrix of `dtype`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        matrix, row, column, _ = unpack_arguments(context, builder, signature, arguments)
        pointer = get_element_pointer(
            builder, get_row_pointer(builder, matrix, row), context.get_data_type(dtype.dtype), column
        )
        return builder.load(pointer, align=1)

    return dtype.dtype(raw_bytes, types.int64, types.int64, dtype), emit


@internal_jit
def load_row(values: ByteMatrix, row: int, first_column: int, out: Array, out_row: int, count: int) -> None:
    """Write `values[row, first_column : first_column + count]` to `out[out_row, :count]`, a float64 matrix."""
    raw_bytes, itemsize = values
    if itemsize == 1:
        for dimension in range(count):
            out[out_row, dimension] = load_value(raw_bytes, row, first_column + dimension, np.uint8)
    elif itemsize == 2:
        for dimension in range(count):
            out[out_row, dimension] = load_value(raw_bytes, row, first_column + dimension, np.int16)
    elif itemsize == 4:
        for dimension in range(count):
            out[out_row, dimension] = load_value(raw_bytes, row, first_column + dimension, np.float32)
    else:
        for dimension in range(count):
            out[out_row, dimension] = load_value(raw_bytes, row, first_column + dimension, np.float64)
