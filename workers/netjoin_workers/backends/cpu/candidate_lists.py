"""Candidate lists: each query's lowest keys, the highest last. An entry is a float64 with a point ID in its low bits.

A short list is kept sorted. A long one is a max-heap with its root at the end, so a sorted list is also a valid heap.
"""

import math
from typing import Any, override

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from netjoin_workers.backends.base import CandidateLists
from netjoin_workers.jit import Array, inline_jit, internal_jit, kernel
from netjoin_workers.jit.intrinsics import (
    get_element_pointer,
    get_row_pointer,
    i32,
    i64,
    intrinsic,
    splat_scalar,
    unpack_arguments,
)

MIN_KEY = 1e-30  # positive and normal, so that entries have the order of their keys
_ID_BITS = 40  # the other 24 keep a key to one part in 4,096
_ID_MASK = 2**_ID_BITS - 1
_NO_ID = _ID_MASK  # an empty entry, or one that `take_pairs` has returned
_VECTOR_LANES = 4
_MAX_SORTED_LENGTH = 96  # a sorted insertion takes linear time, and a heap's takes branches
_ENTRY_VECTOR = ir.VectorType(ir.DoubleType(), _VECTOR_LANES)


@intrinsic
def _insert_sorted(_context: Any, entries: Any, list_index: Any, entry: Any) -> Any:
    """Set list[i] = max(list[i - 1], min(list[i], entry)). Mispredicted branches would cost several times as much."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, list_index, entry = unpack_arguments(context, builder, signature, arguments)
        inserted = splat_scalar(builder, entry, _VECTOR_LANES)
        list_pointer = get_row_pointer(builder, entries, list_index)
        previous = cgutils.alloca_once_value(builder, _ENTRY_VECTOR([-math.inf] * _VECTOR_LANES))
        shift_mask = ir.VectorType(i32, _VECTOR_LANES)(list(range(_VECTOR_LANES - 1, 2 * _VECTOR_LANES - 1)))
        vector_count = builder.udiv(builder.extract_value(entries.shape, 1), i64(_VECTOR_LANES))
        with cgutils.for_range(builder, vector_count) as loop:
            pointer = get_element_pointer(builder, list_pointer, _ENTRY_VECTOR, loop.index)
            current = builder.load(pointer, align=8)
            shifted = builder.shuffle_vector(builder.load(previous), current, shift_mask)
            lower = builder.select(builder.fcmp_ordered("<", current, inserted), current, inserted)
            builder.store(builder.select(builder.fcmp_ordered(">", shifted, lower), shifted, lower), pointer, align=8)
            builder.store(current, previous)

    return types.void(entries, types.int64, types.float64), emit


@internal_jit
def _insert_in_heap(entries: Array, list_index: int, entry: float) -> None:
    """Replace the root of entries[list_index] if `entry` is lower. Heap node i is stored at index `last` - i."""
    last, node, child = entries.shape[1] - 1, 0, 1
    if entry >= entries[list_index, last]:
        return
    while child <= last:
        left = entries[list_index, np.uint64(last - child)]
        right = entries[list_index, np.uint64(max(last - child - 1, 0))]
        if max(left, right) <= entry:
            break
        entries[list_index, np.uint64(last - node)] = max(left, right)
        node = child + (right > left)
        child = 2 * node + 1
    entries[list_index, np.uint64(last - node)] = entry


@inline_jit
def insert_entry(entries: Array, list_index: int, key: float, point_id: int) -> None:
    """Insert into one row of the float64 (list_count, length) `entries`, and drop its highest entry."""
    entry = np.int64(np.float64(key).view(np.int64) & ~_ID_MASK | np.int64(point_id)).view(np.float64)
    if entries.shape[1] <= _MAX_SORTED_LENGTH:
        _insert_sorted(entries, list_index, entry)
    else:
        _insert_in_heap(entries, list_index, float(entry))


@kernel
def _take_id_range(entry_bits: Array, list_indices: Array, first_id: int, id_count: int) -> tuple[Array, Array]:
    """Return int32 (list indices, ID - first_id) of the entries with IDs in the range, and erase those IDs.

    `entry_bits` is the int64 view (list_count, length) of the entries.
    """
    capacity = len(list_indices) * entry_bits.shape[1]
    pair_lists, pair_points, count = np.empty(capacity + 1, np.int32), np.empty(capacity + 1, np.int32), np.uint64(0)
    for list_index in list_indices:
        for slot in range(entry_bits.shape[1]):
            point = np.uint64((entry_bits[list_index, slot] & _ID_MASK) - first_id)
            pair_lists[count], pair_points[count] = list_index, point
            count += np.uint64(point < np.uint64(id_count))
            entry_bits[list_index, slot] |= _NO_ID * (point < np.uint64(id_count))
    return pair_lists[: np.int64(count)], pair_points[: np.int64(count)]


class CpuCandidateLists(CandidateLists):
    """A point's ID is its shard ID followed by its index in the shard."""

    def __init__(self, max_keys: Array, min_length: int, shard_count: int) -> None:
        empty_entries = (np.maximum(max_keys, MIN_KEY).view(np.int64) | _NO_ID).view(np.float64)
        length = math.ceil(min_length / _VECTOR_LANES) * _VECTOR_LANES
        self.entries: Array = np.repeat(empty_entries[:, None], length, axis=1)
        self._point_bits = _ID_BITS - shard_count.bit_length()

    def get_first_id(self, shard_id: int) -> int:
        return shard_id << self._point_bits

    @override
    def get_kth_keys(self, k: int) -> Array:
        if self.entries.shape[1] > _MAX_SORTED_LENGTH:
            self.entries.sort()
        return self.entries[:, k - 1]

    @override
    def get_max_keys(self, list_indices: Array) -> Array:
        return np.asarray(self.entries[list_indices, -1])

    @override
    def take_pairs(self, list_indices: Array, shard_id: int, point_count: int) -> tuple[Array, Array]:
        return _take_id_range(self.entries.view(np.int64), list_indices, self.get_first_id(shard_id), point_count)
