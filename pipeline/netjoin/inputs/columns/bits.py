"""Decode packed bits from binary values, integers, integer lists or hexadecimal text, most significant bit first."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.inputs.columns.lists import RowErrors, find_null_elements, find_rows, is_list, unpack_lists
from netjoin.inputs.columns.numeric import is_text, view_as_numpy
from netjoin.inputs.columns.text import view_bytes
from netjoin_workers.core.ragged import Ragged, compute_offsets

HASH_BYTES = 8
_NOT_HEX = 255
_HEX_VALUES = np.full(256, _NOT_HEX, np.uint8)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def decode_hashes(column: pa.Array) -> NDArray[np.uint8]:
    """Return integers as a `(row_count, 8)` matrix, zero-extended and big-endian, so that a hash equals its digest."""
    values = view_as_numpy(column)
    return values.view(f"u{values.itemsize}").astype(">u8").view(np.uint8).reshape(-1, HASH_BYTES)


def decode_bytes(column: pa.Array) -> tuple[Ragged, RowErrors]:
    """Return the uint8 packed bits of each row."""
    if is_text(column.type):
        return _decode_hex(column)
    if pa.types.is_integer(column.type):
        return Ragged(decode_hashes(column).ravel(), HASH_BYTES * np.arange(len(column) + 1)), {}
    if not is_list(column.type):
        return view_bytes(column), {}
    offsets, elements = unpack_lists(column)
    words = view_as_numpy(elements)
    big_endian = words.astype(words.dtype.newbyteorder(">"), copy=False)
    return Ragged(big_endian.view(np.uint8), offsets * words.itemsize), find_null_elements(offsets, elements)


def _decode_hex(column: pa.Array) -> tuple[Ragged, RowErrors]:
    import pyarrow.compute as pc

    characters = view_bytes(pc.replace_substring_regex(column.cast(pa.large_binary()), b"^0[xX]", b""))
    digits = _HEX_VALUES[characters.items]
    lengths = characters.lengths
    invalid_rows = find_rows(characters.starts, np.flatnonzero(digits == _NOT_HEX))
    digits = np.insert(digits, characters.starts[:-1][lengths % 2 == 1], 0)  # pad to complete bytes
    rows = Ragged(digits[::2] << 4 | digits[1::2], compute_offsets((lengths + 1) // 2))
    return rows, dict.fromkeys(invalid_rows, "is not hexadecimal")


def find_set_bits(packed: NDArray[np.uint8]) -> Ragged:
    """Return the indices of each row's set bits, numbered as `np.unpackbits` numbers them."""
    bit_indices: NDArray[Any] = np.flatnonzero(np.unpackbits(packed).view(bool)) % (8 * packed.shape[1])
    return Ragged(bit_indices, compute_offsets(np.bitwise_count(packed).sum(axis=1, dtype=np.int64)))
