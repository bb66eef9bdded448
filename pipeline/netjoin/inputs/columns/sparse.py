"""Decode columns of sets and of sparse vectors to ragged rows, each sorted by member or index."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.inputs.columns.decimals import read_numbers
from netjoin.inputs.columns.lists import (
    SPARSE_INDEX_ERROR,
    RowErrors,
    find_null_elements,
    get_list_lengths,
    get_sparse_mask,
    is_list,
    unpack_lists,
)
from netjoin.inputs.columns.numeric import unwrap_array, view_as_numpy
from netjoin.inputs.columns.text import encode_symbols
from netjoin_workers.core.ragged import Ragged, compute_offsets, expand_ranges
from netjoin_workers.spaces.sparse import TERM_DTYPE
from netjoin_workers.spaces.split_floats import MAX_EXACT_INTEGER, SPLIT

_ROUNDING_ERROR = "has a sparse value that does not fit in float64; cast the values to float64 to accept rounding"


def decode_sets(column: pa.Array, normalize: str) -> tuple[Ragged, RowErrors]:
    """Return each row's distinct int64 members. A string becomes its 64-bit hash, and a sparse vector its indices."""
    if pa.types.is_struct(column.type):
        rows, errors = decode_sparse_vectors(column, indices_only=True)
        return Ragged(rows.items["index"], rows.starts), errors
    offsets, elements = unpack_lists(column)
    elements = unwrap_array(elements)
    errors = find_null_elements(offsets, elements)
    if elements.null_count == len(elements):
        return Ragged(np.empty(0, np.int64), np.zeros_like(offsets)), errors
    row_indices = _expand_offsets(offsets)
    if pa.types.is_boolean(elements.type):
        true_indices = np.flatnonzero(view_as_numpy(elements))
        row_indices = row_indices[true_indices]
        return _create_ragged(true_indices - offsets[row_indices], row_indices, len(column)), errors
    dictionary, codes = encode_symbols(elements, normalize)
    members, ranks = np.unique(dictionary, return_inverse=True)
    keys = np.sort(row_indices * len(members) + ranks[codes])  # one sort of plain integers orders every row
    row_indices, ranks = np.divmod(keys[np.diff(keys, prepend=-1) != 0], len(members))
    return _create_ragged(members[ranks], row_indices, len(column)), errors


def are_indicator_vectors(sample: list[pa.Array]) -> bool:
    """Return whether lists of integers look like a 0 or 1 for each possible member, rather than the members."""
    if not all(is_list(array.type) and pa.types.is_integer(array.type.value_type) for array in sample):
        return False
    lengths = np.concatenate([get_list_lengths(array) for array in sample])
    if not lengths.min() == lengths.max() > 2:  # a shorter list can be a subset of {0, 1}
        return False
    return all(np.isin(view_as_numpy(unpack_lists(array)[1]), (0, 1)).all() for array in sample)


def decode_sparse_vectors(
    column: pa.Array, width: int | None = None, indices_only: bool = False
) -> tuple[Ragged, RowErrors]:
    """Return each row's non-zero (index, value) terms. As in SciPy, the values of a repeated index are summed.

    `width` is the required number of dimensions. With `indices_only`, rounding a value is not an error.
    """
    is_struct = pa.types.is_struct(column.type)
    offsets, elements = unpack_lists(column.field("values") if is_struct else column)
    errors = find_null_elements(offsets, elements)
    row_indices = _expand_offsets(offsets)
    indices = np.arange(offsets[-1]) - offsets[row_indices]  # correct for dense rows
    values = view_as_numpy(elements).astype(np.float64)
    if not indices_only and not pa.types.is_floating(elements.type):
        is_large = np.abs(values) >= MAX_EXACT_INTEGER
        if is_large.any():
            is_rounded = is_large & (read_numbers(elements, SPLIT).imag != 0)
            errors = dict.fromkeys(row_indices[is_rounded].tolist(), _ROUNDING_ERROR) | errors
    dimensions = np.diff(offsets)
    if is_struct:
        dimensions, index_errors = _read_sparse_indices(column, dimensions, row_indices, indices)
        errors |= index_errors
    if width is not None:
        for row in np.flatnonzero(dimensions != width).tolist():
            errors[row] = f"has {dimensions[row]} values, not {width}"
    row_indices, indices, values = _sum_duplicates(row_indices, indices, values)
    nonzero = slice(None) if values.all() else np.flatnonzero(values)
    terms = np.empty(len(values[nonzero]), TERM_DTYPE)
    terms["index"] = indices[nonzero]
    terms["value"] = values[nonzero]
    return _create_ragged(terms, row_indices[nonzero], len(column)), errors


def _read_sparse_indices(
    column: pa.Array, value_counts: NDArray[Any], row_indices: NDArray[Any], indices: NDArray[Any]
) -> tuple[NDArray[Any], RowErrors]:
    """Write the stored indices of the sparse rows into `indices`. Return each row's dimensions, and the errors."""
    sparse_mask = get_sparse_mask(column)
    offsets, stored_indices = unpack_lists(column.field("indices"))
    counts_match = sparse_mask & (np.diff(offsets) == value_counts)
    element_indices = expand_ranges(offsets[:-1][counts_match], value_counts[counts_match])
    indices[counts_match[row_indices]] = view_as_numpy(stored_indices)[element_indices]
    invalid_mask = sparse_mask & ~counts_match
    dimensions = value_counts
    if "size" in column.type.names:
        dimensions = np.where(sparse_mask, view_as_numpy(column.field("size")), value_counts)
        invalid_mask[row_indices[(indices < 0) | (indices >= dimensions[row_indices])]] = True
    index_errors = dict.fromkeys(np.flatnonzero(invalid_mask).tolist(), SPARSE_INDEX_ERROR)
    return dimensions, find_null_elements(offsets, stored_indices) | index_errors


def _sum_duplicates(
    row_indices: NDArray[Any], indices: NDArray[Any], values: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the canonical form of a COO matrix whose `row_indices` are already sorted."""
    is_same_row = row_indices[1:] == row_indices[:-1]
    if not (is_same_row & (indices[1:] <= indices[:-1])).any():
        return row_indices, indices, values
    order = _argsort_within_rows(row_indices, indices)
    indices, values = indices[order], values[order]
    run_starts = np.flatnonzero(np.append(True, (indices[1:] != indices[:-1]) | ~is_same_row))
    with np.errstate(all="ignore"):  # the space rejects a sum that is not finite
        return row_indices[run_starts], indices[run_starts], np.add.reduceat(values, run_starts)


def _argsort_within_rows(row_indices: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    index_range = int(indices.max()) - int(indices.min()) + 1
    if index_range * (int(row_indices[-1]) + 1) >= 2**63:  # a combined key would overflow
        return np.lexsort((indices, row_indices))
    return np.argsort(row_indices * index_range + (indices - indices.min()), kind="stable")


def _expand_offsets(offsets: NDArray[Any]) -> NDArray[Any]:
    """Return the row index of each element."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _create_ragged(items: NDArray[Any], row_indices: NDArray[Any], row_count: int) -> Ragged:
    return Ragged(items, compute_offsets(np.bincount(row_indices, minlength=row_count)))
