"""Rows of unequal length, in CSR form: strings, sets and sparse vectors. The stages treat them like a matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from netjoin_workers.jit import Array, kernel, make_read_only, no_nrt_kernel

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 divided by the golden ratio
_HASH_SEED = np.uint64(0xCBF29CE484222325)  # FNV's offset basis
_MIN_FAST_PATH_RANGES = 1024  # for fewer, testing for the fast path saves nothing


def expand_ranges(starts: Array, counts: Array) -> Array:
    """Return the concatenation of arange(start, start + count) for each range."""
    if len(counts) > _MIN_FAST_PATH_RANGES and (counts == 1).all():
        return starts.astype(np.int64)
    indices: Array = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return indices


def compute_offsets(counts: Array) -> Array:
    """Return 0 followed by the cumulative sum of `counts`."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])


@kernel
def _hash_rows(words: Array, starts: Array) -> Array:
    """Return a uint64 hash of each row of the uint32 `words`. `starts` is int64 (row_count + 1,)."""
    hashes = np.empty(len(starts) - 1, np.uint64)
    for row in range(len(hashes)):
        state = _HASH_SEED
        for i in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            state = (state ^ np.uint64(words[i])) * HASH_MULTIPLIER
        hashes[row] = state
    return hashes


@no_nrt_kernel
def _gather_rows(source: Array, source_starts: Array, out_starts: Array, out: Array) -> None:
    """Fill each row of the uint8 `out` from source[source_starts[row]:]. `out_starts` is int64 (row_count + 1,)."""
    for row in range(len(source_starts)):
        source_start, out_start = np.uint64(source_starts[row]), np.uint64(out_starts[row])
        for i in range(np.uint64(out_starts[row + 1] - out_starts[row])):
            out[out_start + i] = source[source_start + i]


class Ragged:
    """Row i is items[starts[i] : starts[i + 1]]. `items` is flat, and may have a structured dtype; starts[0] is 0."""

    def __init__(self, items: Array, starts: Array) -> None:
        self.items = make_read_only(items)
        self.starts = make_read_only(starts.astype(np.int64, copy=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.items, self.starts)

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Ragged:
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.items for part in parts]), compute_offsets(lengths))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self.concatenate(*arguments) if function is np.concatenate else NotImplemented

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, indices: Array | slice) -> Ragged:
        source_starts = self.starts[:-1][indices]
        lengths = self.starts[1:][indices] - source_starts
        starts = compute_offsets(lengths)
        if isinstance(indices, slice) and indices.step is None and len(source_starts):
            return Ragged(self.items[source_starts[0] : source_starts[-1] + lengths[-1]], starts)
        items = np.empty(starts[-1], self.dtype)
        item_bytes = items.itemsize
        _gather_rows(self.items.view(np.uint8), source_starts * item_bytes, starts * item_bytes, items.view(np.uint8))
        return Ragged(items, starts)

    def get_row(self, index: int) -> Array:
        return self.items[self.starts[index] : self.starts[index + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.items.dtype)

    @property
    def nbytes(self) -> int:
        return self.items.nbytes + self.starts.nbytes

    @property
    def byte_view(self) -> tuple[Array, Array]:
        """The items as uint8, and the rows' byte offsets."""
        return self.items.view(np.uint8), self.starts * self.items.itemsize

    def astype(self, dtype: Any, copy: bool = False) -> Ragged:
        """Convert the items to `dtype`, unless they are structured."""
        return self if self.dtype.names else Ragged(self.items.astype(dtype, copy=copy), self.starts)

    def copy(self) -> Ragged:
        return Ragged(self.items.copy(), self.starts)

    def hash_rows(self) -> Array:
        """Return a uint64 hash of each row. The item size must be a multiple of 4 bytes."""
        return _hash_rows(self.items.view(np.uint32), self.starts * (self.items.itemsize // 4))

    def rows_differ(self, left_indices: Array, right_indices: Array) -> Array:
        """Return, for each i, whether row left_indices[i] differs from row right_indices[i]."""
        left, right = self[left_indices], self[right_indices]
        differs = left.lengths != right.lengths
        same_length = np.flatnonzero(~differs)
        left, right = left[same_length], right[same_length]
        differs[same_length.repeat(left.lengths)[left.items != right.items]] = True
        return np.asarray(differs)
