"""The rows of one side as points: rows with equal values and equal keys are stored once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netjoin_workers.core.ragged import Ragged, compute_offsets, expand_ranges
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.jit.intrinsics import prefetch_row
from netjoin_workers.spaces.base import Values, Vectors

_KEY_MULTIPLIER = np.uint64(1_000_003)  # a prime, so that the order of the key columns affects the hash
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio; mixes a hash into its high bits
_COMPARISON_BATCH_SIZE = 2048  # pairs of rows; bounds the memory of the gathered copies
_PREFETCH_BYTES = 2048  # of the next row in a cycle of a permutation
_MIN_IN_PLACE_FRACTION = 7 / 8  # of the rows selected; the others are moved too, and their memory is not released


def find_widest_dtype(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the dtype that holds all of `dtypes`. Each dtype that a space stores holds all the narrower ones."""
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(np.uint8))


@dataclass(frozen=True)
class Points:
    """Distinct rows. Point i represents the input rows `row_ids[starts[i] : starts[i + 1]]`, in ascending order."""

    vectors: Vectors
    keys: Array  # `(point_count, key_count)`: the encoded `by` and `where` columns
    starts: Array  # `(point_count + 1,)`
    row_ids: Array  # `(row_count,)`

    @classmethod
    def create(cls, vectors: Vectors, keys: Array, row_ids: Array, copy_counts: Array | None = None) -> Points:
        """Return read-only points that have `copy_counts` rows each, or one row each by default."""
        starts = np.arange(len(row_ids) + 1) if copy_counts is None else compute_offsets(copy_counts)
        return cls(vectors.to_read_only(), make_read_only(keys), starts, make_read_only(row_ids))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def count_copies(self) -> Array:
        """Return the number of input rows that each point represents."""
        return np.diff(self.starts)

    def take(self, selection: Array | slice) -> Points:
        """Return the points at `selection`: indices, a mask or a slice."""
        copy_counts = self.count_copies()[selection]
        row_ids = self.row_ids[expand_ranges(self.starts[:-1][selection], copy_counts)]
        return Points.create(self.vectors.take(selection), self.keys[selection], row_ids, copy_counts)


@kernel
def _hash_rows(words: Array, multipliers: Array) -> Array:
    """Return uint64 `(row_count,)` from uint8 or uint32 `(row_count, width)` and uint32 `(width,)`."""
    hashes = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        total = np.uint64(0)
        for j in range(words.shape[1]):
            word = np.uint32(words[i, j])  # xor-shifted, since round floats differ only in their high bits
            total += np.uint64(np.uint32(word ^ (word >> 15))) * np.uint64(multipliers[j])
        hashes[i] = total
    return hashes


def find_copies(values: Values, keys: Array) -> tuple[Array, Array, Array]:
    """Group the rows whose `values` and `keys` are equal.

    Return the first row of each group, in ascending order; each group's size; and the rows of all groups, group by
    group. A hash collision may split a group, which costs only time.
    """
    row_count = len(values)
    rows_differ: Callable[[Array, Array], Array]
    if isinstance(values, Ragged):
        hashes = values.hash_rows()
        rows_differ = values.rows_differ
    else:
        words = make_read_only(values).view(np.uint8 if values.itemsize < 4 else np.uint32)
        hashes = _hash_rows(words, np.random.default_rng(0).integers(2**32, size=words.shape[1], dtype=np.uint32))

        def rows_differ(first_rows: Array, second_rows: Array) -> Array:
            return np.asarray((words[first_rows] != words[second_rows]).any(axis=1))

    for key_column in keys.T:
        hashes = hashes * _KEY_MULTIPLIER + key_column.astype(np.uint64)

    # With each row's index in the low bits, a plain sort replaces a stable argsort, which is many times slower.
    index_bits = np.uint64(row_count.bit_length())
    sort_keys = np.sort(
        (hashes * _FIBONACCI_MULTIPLIER) >> index_bits << index_bits | np.arange(row_count, dtype=np.uint64)
    )
    equal_hash_positions = np.flatnonzero((sort_keys[1:] ^ sort_keys[:-1]) >> index_bits == 0)
    if not len(equal_hash_positions):
        return np.arange(row_count), np.ones(row_count, np.int64), np.arange(row_count)

    order = (sort_keys ^ (sort_keys >> index_bits << index_bits)).view(np.int64)
    is_group_start = np.ones(row_count, bool)
    for positions in np.array_split(equal_hash_positions, len(equal_hash_positions) // _COMPARISON_BATCH_SIZE + 1):
        rows, next_rows = order[positions], order[positions + 1]
        is_group_start[positions + 1] = rows_differ(rows, next_rows) | (keys[rows] != keys[next_rows]).any(axis=1)
    group_starts = np.flatnonzero(is_group_start)

    group_order = np.full(row_count, -1)  # a scatter sorts the groups by their first row in linear time
    group_order[order[group_starts]] = np.arange(len(group_starts))
    group_order = group_order[group_order >= 0]
    group_sizes = np.diff(group_starts, append=row_count)[group_order]
    group_starts = group_starts[group_order]
    return order[group_starts], group_sizes, order[expand_ranges(group_starts, group_sizes)]


@kernel
def _permute_rows(rows: Array, order: Array, row_buffer: Array) -> None:
    """Replace uint8 `(row_count, row_bytes)` `rows` with `rows[order]`, in place, one cycle at a time.

    `order`, int64 `(row_count,)`, is overwritten with -1. `row_buffer` is uint8 `(row_bytes,)` scratch.
    """
    for cycle_start in range(len(order)):
        target = cycle_start
        if order[target] < 0:
            continue
        for j in range(rows.shape[1]):
            row_buffer[j] = rows[target, j]
        while order[target] != cycle_start:
            source = order[target]
            prefetch_row(rows, order[source], _PREFETCH_BYTES)
            target_row, source_row = rows[target], rows[source]
            for j in range(rows.shape[1]):
                target_row[j] = source_row[j]
            order[target] = -1
            target = source
        for j in range(rows.shape[1]):
            rows[target, j] = row_buffer[j]
        order[target] = -1


def reorder_rows(rows: Values, indices: Array) -> Values:
    """Return `rows[indices]`, for distinct `indices`.

    A writable matrix may be permuted in place, since allocating new memory costs more than the copying.
    """
    if isinstance(rows, Ragged):
        return rows[indices]
    if not rows.flags.writeable or len(indices) < _MIN_IN_PLACE_FRACTION * len(rows):
        return rows.take(indices, axis=0)
    is_unselected = np.ones(len(rows), bool)
    is_unselected[indices] = False
    order = np.append(indices, np.flatnonzero(is_unselected))
    _permute_rows(rows.view(np.uint8), order, np.empty(rows.strides[0], np.uint8))
    return rows[: len(indices)]
