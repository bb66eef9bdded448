"""Predicates on Arrow types, and NumPy views of Arrow arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def is_number(arrow_type: pa.DataType) -> bool:
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(predicate(arrow_type) for predicate in predicates)


def is_text(arrow_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type) or pa.types.is_string_view(arrow_type)
    )


def is_binary(arrow_type: pa.DataType) -> bool:
    predicates = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)
    return any(predicate(arrow_type) for predicate in predicates)


def unwrap_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that `unwrap_array` produces, except that string and binary views remain."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return unwrap_type(arrow_type.storage_type)
    if pa.types.is_list_view(arrow_type) or pa.types.is_large_list_view(arrow_type):
        return pa.large_list(arrow_type.value_type)
    return unwrap_type(arrow_type.value_type) if pa.types.is_dictionary(arrow_type) else arrow_type


def unwrap_array(column: pa.Array) -> pa.Array:
    """Return the plain values of an extension, dictionary or view array."""
    if isinstance(column, pa.ExtensionArray):
        return unwrap_array(column.storage)
    if isinstance(column, pa.StringViewArray | pa.BinaryViewArray):  # few Arrow kernels accept views
        return column.cast(pa.large_string() if is_text(column.type) else pa.large_binary())
    if isinstance(column, pa.ListViewArray | pa.LargeListViewArray):
        sizes = view_as_numpy(column.sizes) * view_as_numpy(column.is_valid())
        offsets = pa.array(np.append(0, np.cumsum(sizes, dtype=np.int64)))
        return pa.LargeListArray.from_arrays(offsets, column.flatten(), mask=column.is_null())
    return unwrap_array(column.dictionary_decode()) if isinstance(column, pa.DictionaryArray) else column


def get_numpy_dtype(arrow_type: pa.DataType) -> np.dtype[Any]:
    """Return the dtype of `view_as_numpy`. For a temporal type it is the integer type of the ticks."""
    if pa.types.is_boolean(arrow_type):
        return np.dtype(bool)
    if pa.types.is_null(arrow_type):
        return np.dtype(np.float32)
    if pa.types.is_decimal(arrow_type):
        return np.dtype(np.float64)
    type_code = "f" if pa.types.is_floating(arrow_type) else "u" if pa.types.is_unsigned_integer(arrow_type) else "i"
    return np.dtype(f"{type_code}{arrow_type.byte_width}")


def view_as_numpy(array: pa.Array) -> NDArray[Any]:
    """Return a read-only view, in which nulls have unspecified values. Arrow's `to_numpy` would import pandas."""
    dtype = get_numpy_dtype(array.type)
    if array.null_count == len(array):
        return np.zeros(len(array), dtype)
    if pa.types.is_boolean(array.type):
        return view_as_numpy(array.cast(pa.uint8())).view(bool)
    if pa.types.is_decimal(array.type):
        # Arrow's direct cast can miss the nearest float64; its parser does not.
        return view_as_numpy(array.cast(pa.large_string()).cast(pa.float64()))
    view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    view.flags.writeable = False
    return view


def find_null_indices(array: pa.Array) -> NDArray[np.intp]:
    return np.flatnonzero(view_as_numpy(array.is_null())) if array.null_count else np.empty(0, np.intp)
