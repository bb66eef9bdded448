"""Decode a column of lists, or of Spark ML vectors, to a dense matrix."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.inputs.columns.decimals import read_numbers
from netjoin.inputs.columns.numeric import find_null_indices, is_number, view_as_numpy

type RowErrors = dict[int, str]
"""The error message of each invalid row, by row index."""

NULL_ELEMENT_ERROR = "holds a null or NaN"
SPARSE_INDEX_ERROR = "has sparse indices that do not fit its size or values"

_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE_TYPE = 0
_FLOAT64 = np.dtype(np.float64)


def get_element_type(arrow_type: pa.DataType) -> pa.DataType | None:
    """Return the element type of a list of numbers or of a Spark vector, and None for any other type."""
    if pa.types.is_struct(arrow_type):
        return get_element_type(arrow_type.field("values").type) if arrow_type.names == _SPARK_FIELDS else None
    return arrow_type.value_type if is_list(arrow_type) and is_number(arrow_type.value_type) else None


def is_list(arrow_type: pa.DataType) -> bool:
    predicates = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(predicate(arrow_type) for predicate in predicates)


def is_sparse_struct(arrow_type: pa.DataType) -> bool:
    """Return whether this is a struct of `indices` and `values`, optionally with Spark's `size` and `type`."""
    if not pa.types.is_struct(arrow_type) or not {"indices", "values"} <= set(arrow_type.names) <= set(_SPARK_FIELDS):
        return False
    index_type = get_element_type(arrow_type.field("indices").type)
    value_type = get_element_type(arrow_type.field("values").type)
    if index_type is None or value_type is None:
        return False
    return bool(pa.types.is_integer(index_type) or pa.types.is_null(index_type))


def unpack_lists(column: pa.Array) -> tuple[NDArray[Any], pa.Array]:
    """Return the offsets, starting at 0, and the elements of a list array. Arrow's `.values` ignores slicing."""
    offsets = _get_offsets(column)
    return offsets - offsets[0], column.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))


def find_rows(offsets: NDArray[Any], element_indices: NDArray[Any]) -> list[int]:
    """Return the row that contains each element."""
    rows: list[int] = (np.searchsorted(offsets, element_indices, side="right") - 1).tolist()
    return rows


def find_null_elements(offsets: NDArray[Any], elements: pa.Array) -> RowErrors:
    return dict.fromkeys(find_rows(offsets, find_null_indices(elements)), NULL_ELEMENT_ERROR)


def get_list_lengths(column: pa.Array) -> NDArray[Any]:
    """Return the dimensions of each row: 0 for a null, and for a sparse vector without a `size`."""
    is_struct = pa.types.is_struct(column.type)
    if pa.types.is_null(column.type) or (is_struct and "size" not in column.type.names):
        return np.zeros(len(column), np.int64)
    if is_struct:
        dense_lengths = get_list_lengths(column.field("values"))
        lengths = np.where(get_sparse_mask(column), view_as_numpy(column.field("size")), dense_lengths)
    else:
        lengths = np.diff(_get_offsets(column))
    lengths[find_null_indices(column)] = 0
    return lengths


def get_sparse_mask(column: pa.Array) -> NDArray[Any]:
    """Return which rows of a struct column are stored sparse. Spark mixes dense and sparse rows."""
    if "type" not in column.type.names:
        return np.ones(len(column), bool)
    return np.asarray(view_as_numpy(column.field("type")) == _SPARK_SPARSE_TYPE)


def decode_lists(column: pa.Array, width: int, dtype: np.dtype[Any] = _FLOAT64) -> tuple[NDArray[Any], RowErrors]:
    """Return a `(row_count, width)` matrix that casts losslessly to `dtype`, and the errors of the invalid rows.

    It is a view if all rows are dense and of this width. The values of an invalid row are unspecified.
    """
    if pa.types.is_fixed_size_list(column.type) and column.type.list_size == width:
        elements = column.values.slice(column.offset * width, len(column) * width)
        if not elements.null_count:  # the common case needs no per-row checks
            return read_numbers(elements, dtype).reshape(len(column), width), {}
    lengths = get_list_lengths(column)
    has_width = lengths == width
    errors = {
        int(row): f"has {lengths[row]} values, not {width}" if lengths[row] else "is an empty list"
        for row in np.flatnonzero(~has_width)
    }
    if not has_width.any():
        return np.zeros((len(column), width), bool), errors
    is_struct = pa.types.is_struct(column.type)
    sparse_mask = get_sparse_mask(column) if is_struct else np.zeros(len(column), bool)
    dense_mask = has_width & ~sparse_mask
    offsets, elements = unpack_lists(column.field("values") if is_struct else column)
    errors = find_null_elements(offsets, elements) | errors
    values = read_numbers(elements, dtype)
    if dense_mask.all():
        return values.reshape(len(column), width), errors
    matrix = np.zeros((len(column), width), values.dtype)
    value_counts = np.diff(offsets)
    matrix[dense_mask] = values[np.repeat(dense_mask, value_counts)].reshape(-1, width)
    if sparse_mask.any():
        errors |= _scatter_sparse_rows(matrix, has_width & sparse_mask, column.field("indices"), values, value_counts)
    return matrix, errors


def _scatter_sparse_rows(
    matrix: NDArray[Any],
    row_mask: NDArray[Any],
    index_lists: pa.Array,
    values: NDArray[Any],
    value_counts: NDArray[Any],
) -> RowErrors:
    """Write the rows in `row_mask` into `matrix`. `values` holds the values of all rows, concatenated."""
    offsets, indices = unpack_lists(index_lists)
    index_counts = np.diff(offsets)
    counts_match = row_mask & (index_counts == value_counts)
    rows = np.repeat(np.flatnonzero(counts_match), value_counts[counts_match])
    columns = view_as_numpy(indices)[np.repeat(counts_match, index_counts)]
    in_bounds = (columns >= 0) & (columns < matrix.shape[1])
    matrix[rows[in_bounds], columns[in_bounds]] = values[np.repeat(counts_match, value_counts)][in_bounds]
    invalid_rows = np.union1d(np.flatnonzero(row_mask & ~counts_match), rows[~in_bounds])
    return dict.fromkeys(invalid_rows.tolist(), SPARSE_INDEX_ERROR)


def _get_offsets(column: pa.Array) -> NDArray[Any]:
    if pa.types.is_fixed_size_list(column.type):
        return np.asarray((column.offset + np.arange(len(column) + 1)) * column.type.list_size)
    return view_as_numpy(column.offsets)
