"""Decode columns of strings to bytes, code points or hashes."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from netjoin.inputs.columns.lists import RowErrors, find_null_elements, unpack_lists
from netjoin.inputs.columns.normalization import normalize_text
from netjoin.inputs.columns.numeric import is_text, unwrap_array, view_as_numpy
from netjoin_workers.core.ragged import Ragged, compute_offsets

MAX_TEXT_LENGTH = 65_536  # in code points; the cost of an edit distance is the product of two lengths
_MAX_ASCII = 0x7F


def view_bytes(column: pa.Array) -> Ragged:
    """Return the bytes of strings or binary values. Casting a slice in Arrow would cost as much as its parent array."""
    buffers = column.buffers()
    if pa.types.is_fixed_size_binary(column.type):
        offsets = np.arange(column.offset, column.offset + len(column) + 1) * column.type.byte_width
    else:
        is_large = pa.types.is_large_binary(column.type) or pa.types.is_large_string(column.type)
        offset_dtype = np.dtype(np.int64 if is_large else np.int32)
        offsets = np.frombuffer(buffers[1], offset_dtype, len(column) + 1, offset_dtype.itemsize * column.offset)
    return Ragged(np.frombuffer(buffers[-1] or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])


def decode_code_points(column: pa.Array, normalize: str) -> tuple[Ragged, RowErrors]:
    """Return the uint32 code points of each normalized string."""
    rows = view_bytes(normalize_text(column, normalize))
    errors: RowErrors = {}
    if rows.items.max(initial=0) <= _MAX_ASCII:
        rows = rows.astype(np.uint32)
    else:
        try:
            rows = _decode_utf8(rows)
        except UnicodeDecodeError:  # not all Parquet writers validate strings
            errors = {row: "is not valid UTF-8" for row in range(len(rows)) if not _is_utf8(rows.get_row(row))}
            rows = _decode_utf8(clear_rows(rows, list(errors)))
    for row in np.flatnonzero(rows.lengths > MAX_TEXT_LENGTH).tolist():
        errors[row] = f"has {len(rows.get_row(row)):,} characters, and the limit is {MAX_TEXT_LENGTH:,}"
    return rows, errors


def _decode_utf8(rows: Ragged) -> Ragged:
    code_points = np.frombuffer(str(rows.items.data, "utf-8").encode("utf-32-le"), "<u4")
    continuation_indices = np.flatnonzero(rows.items & 0xC0 == 0x80)
    return Ragged(code_points, rows.starts - np.searchsorted(continuation_indices, rows.starts))


def _is_utf8(row: NDArray[Any]) -> bool:
    with suppress(UnicodeDecodeError):
        str(row.data, "utf-8")
        return True
    return False


def encode_symbols(elements: pa.Array, normalize: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Dictionary-encode integers or strings. Return the int64 dictionary, with strings hashed, and the codes."""
    encoded = elements.dictionary_encode(null_encoding="encode")
    codes = view_as_numpy(encoded.indices)
    if not is_text(elements.type):
        return view_as_numpy(encoded.dictionary).astype(np.int64), codes
    strings = normalize_text(encoded.dictionary, normalize).cast(pa.large_binary())
    hashes = (xxhash.xxh3_64_intdigest(string or b"") for string in strings.to_pylist())
    return np.fromiter(hashes, np.uint64, len(strings)).view(np.int64), codes


def hash_string_lists(column: pa.Array, normalize: str) -> tuple[Ragged, RowErrors]:
    """Return the int64 hash of each string in each list."""
    offsets, elements = unpack_lists(column)
    elements = unwrap_array(elements)
    dictionary, codes = encode_symbols(elements, normalize)
    return Ragged(dictionary[codes], offsets), find_null_elements(offsets, elements)


def clear_rows(rows: Ragged, row_indices: list[int]) -> Ragged:
    """Return a copy in which the rows at `row_indices` are empty."""
    keep_mask = np.ones(len(rows), bool)
    keep_mask[row_indices] = False
    return Ragged(rows.items[np.repeat(keep_mask, rows.lengths)], compute_offsets(rows.lengths * keep_mask))
