"""Hamming distance: the number of differing bits, or of differing symbols."""

from dataclasses import dataclass, field
from typing import Literal, override

import numpy as np

from netjoin_workers.core.registry import declare_choice
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.jit.simd_bits import count_set_bits
from netjoin_workers.spaces.base import Side, Values, Vectors, narrow_dtype, prefetch_later_pair
from netjoin_workers.spaces.edit_space import EditSpace

_SYMBOL_CLASS_COUNT = 31  # fits a uint32, and is prime, so that round numbers fall in different classes
_ODD_CLASS_MASK = np.uint64(0xAAAAAAAAAAAAAAAA)


@kernel
def _count_differing_symbols(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return float64 `(pair_count,)`. The matrices may also be SPLIT."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(left_indices)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        i, j = left_indices[pair], right_indices[pair]
        total = 0
        for column in range(left.shape[1]):
            total += left[i, column] != right[j, column]
        distances[pair] = total
    return distances


@kernel
def _count_differing_bits(left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
    """Return float64 `(pair_count,)`, for uint8 or uint64 `(row_count, word_count)` matrices."""
    distances = np.empty(len(left_indices), np.float64)
    for pair in range(len(left_indices)):
        prefetch_later_pair(left, right, left_indices, right_indices, pair)
        i, j = left_indices[pair], right_indices[pair]
        total = 0
        for column in range(left.shape[1]):
            total += count_set_bits(left[i, column] ^ right[j, column])
        distances[pair] = total
    return distances


@kernel
def _encode_symbol_classes(values: Array, one_hot: Array) -> None:
    """Write the class of each of `(row_count, width)` `values` as one set bit of `one_hot`, uint32 and no narrower."""
    for i in range(len(values)):
        for column in range(values.shape[1]):
            value = np.float64(values[i, column].real)
            is_integer = abs(value) < 2.0**53 and value == np.floor(value)
            symbol = np.int64(value) if is_integer else np.float64(value).view(np.int64)
            one_hot[i, column] = 1 << symbol % _SYMBOL_CLASS_COUNT


def count_bits(words: Array) -> Array:
    """Return the number of set bits in each row, as int64 `(row_count,)`."""
    return np.asarray(np.einsum("ij->i", np.bitwise_count(words), dtype=np.int64))  # `sum` is slow on short rows


@dataclass(frozen=True)
class Hamming(EditSpace):
    """The number of bits, or of positions, at which two rows differ.

    Args:
        encoding: "hex" reads text as hexadecimal bits, "bits" reads integer lists as packed bits, and "symbols"
            compares both by position. None compares them by position unless they may be bits, which is an error.
    """

    encoding: Literal["hex", "bits", "symbols"] | None = declare_choice(None, ("hex", "bits", "symbols"))
    bits: bool = field(default=False, repr=False)  # rows are packed bits, instead of symbols

    name = "hamming"
    methods = ("bits",)
    supports_split = True
    literal_encoding = ("symbols", "compare them by position")

    @property
    @override
    def input_type(self) -> str:  # type: ignore[override]
        return self.encoding or "symbols"

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return 8 * dimensions if self.bits else dimensions

    def compute_signatures(self, values: Array) -> Array:
        """Return rows as uint64 words: their packed bits, or a one-hot uint32 for the class of each symbol."""
        width = values.shape[1]
        if self.bits:
            padded_values = np.pad(values, [(0, 0), (0, -width % 8)]) if width % 8 else values
            return make_read_only(padded_values).view(np.uint64)
        one_hot = np.zeros((len(values), width + width % 2), np.uint32)
        _encode_symbol_classes(make_read_only(values), one_hot)
        return make_read_only(one_hot).view(np.uint64)

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        """Use the number of set bits, or of symbols of odd class, as the norm. An edit changes it by at most 1."""
        if self.bits:
            return Vectors(make_read_only(values), count_bits(self.compute_signatures(values)).astype(np.float64))
        with np.errstate(invalid="ignore"):
            values = make_read_only(narrow_dtype(values))
        norms = count_bits(self.compute_signatures(values) & _ODD_CLASS_MASK)
        return Vectors(values, np.where(np.isfinite(values).all(axis=1), norms, np.nan))

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        if not self.bits:
            return _count_differing_symbols(left.values, right.values, left_indices, right_indices)
        dtype = np.uint8 if left.values.shape[1] % 8 else np.uint64
        return _count_differing_bits(left.values.view(dtype), right.values.view(dtype), left_indices, right_indices)
