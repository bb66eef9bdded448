"""Convert inputs without named columns to Arrow tables: lists, series, arrays and sparse matrices."""

from contextlib import suppress
from datetime import datetime
from itertools import compress
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.errors import InputError

VALUE_COLUMN = "value"
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def is_supported_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def convert_to_array(values: Any) -> pa.Array:
    """Convert with Arrow's type inference, extended to integers above 2^63, frozen sets and big-endian arrays."""
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and not dtype.isnative:
        values = np.asarray(values).astype(dtype.newbyteorder("="))
    array = _infer_array(values)
    return _correct_inferred_type(values, array) if dtype is None or dtype == np.dtype(object) else array


def _correct_inferred_type(values: Any, array: pa.Array) -> pa.Array:
    """Restore nanoseconds, or raise TypeError, where the type that Arrow inferred silently lost information."""
    if pa.types.is_floating(array.type):
        has_integers = any(issubclass(value_type, int | np.integer) for value_type in set(map(type, values)))
        if has_integers and any(isinstance(value, int | np.integer) and int(value) != float(value) for value in values):
            raise TypeError("it mixes floats with integers that float64 would round")
    elif pa.types.is_timestamp(array.type) or (
        pa.types.is_date(array.type) and len(set(map(type, values)) - {NoneType}) > 1
    ):
        non_null = list(compress(values, array.is_valid().to_pylist()))
        if len({(isinstance(value, datetime), getattr(value, "tzinfo", None) is None) for value in non_null}) > 1:
            raise TypeError("it mixes dates with times, or times with and without a zone")
        if any(getattr(value, "nanosecond", 0) for value in non_null):
            return pa.array(values, pa.timestamp("ns", array.type.tz), from_pandas=True)
    return array


def _infer_array(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:
        for arrow_type in (pa.uint64(), pa.list_(pa.uint64())):
            with suppress(*CONVERSION_ERRORS):
                return pa.array(values, arrow_type, from_pandas=True)
        raise OverflowError("its integers fit neither int64 nor uint64; give longer hashes as bytes") from None
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return pa.array([*map(_convert_value, values)], from_pandas=True)


def _convert_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="), copy=False)
    return list(value) if isinstance(value, frozenset) else value


def convert_sequence(values: Any, side: str) -> pa.Table:
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # Arrow would truncate each value at its first zero
        values = pa.array(np.ascontiguousarray(values), pa.binary(values.itemsize))
    elif isinstance(values, np.ndarray) and values.dtype.kind in "UT":
        values = values.tolist()
    try:
        return pa.table(
            {VALUE_COLUMN: values if isinstance(values, pa.Array | pa.ChunkedArray) else convert_to_array(values)}
        )
    except CONVERSION_ERRORS as error:
        raise InputError(
            f"The {side} input cannot be read as one column: {error}. Give every row the same type of value."
        ) from error


def convert_matrix(matrix: NDArray[Any]) -> pa.Table:
    values = pa.array(matrix.astype(matrix.dtype.newbyteorder("="), copy=False).ravel())
    return pa.table({VALUE_COLUMN: pa.FixedSizeListArray.from_arrays(values, matrix.shape[1])})


def convert_sparse_matrix(matrix: Any, side: str) -> pa.Table:
    """Convert any of SciPy's sparse formats. The indices and values of CSR are not copied."""
    if matrix.ndim != 2 or not is_supported_dtype(matrix.dtype):
        raise InputError(
            f"The {side} input is a sparse array of {matrix.dtype}, with shape {matrix.shape}. "
            "Give it two dimensions, and integers or floats of up to 64 bits."
        )
    rows = matrix.tocsr()
    offsets = pa.array(rows.indptr.astype(np.int64))
    indices, values = (pa.LargeListArray.from_arrays(offsets, pa.array(array)) for array in (rows.indices, rows.data))
    sizes = pa.array(np.full(rows.shape[0], rows.shape[1]))
    return pa.table({VALUE_COLUMN: pa.StructArray.from_arrays([sizes, indices, values], ["size", "indices", "values"])})
