"""Final results: pairs sorted by left row, distance and right row."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets, expand_ranges
from netjoin_workers.jit import Array, kernel, make_read_only, no_nrt_kernel
from netjoin_workers.topk.collectors import NO_ROW, Candidates


@kernel
def _find_in_csr(starts: Array, columns: Array, target_rows: Array, target_columns: Array) -> Array:
    """Return the indices into `columns` of the target (row, column) pairs that are present. All arrays are int64."""
    indices, count = np.empty(len(target_rows) + 1, np.int64), 0
    for target in range(len(target_rows)):
        for index in range(starts[target_rows[target]], starts[target_rows[target] + 1]):
            indices[count] = index
            count += columns[index] == target_columns[target]
    return indices[:count]


@no_nrt_kernel
def _flatten_top_k(
    left_rows: Array, right_rows: Array, distances: Array, k: int, excluded_rows: Array, out: Matches
) -> int:
    """Write each query's first k valid entries to `out`, which needs one spare entry, and return their count.

    `right_rows` (int64) and `distances` (float64) are (query_count, width). `excluded_rows` is empty or (query_count,).
    """
    count = np.uint64(0)
    for query in range(len(right_rows)):
        excluded_row, stop = excluded_rows[query] if len(excluded_rows) else NO_ROW, count + np.uint64(k)
        for slot in range(right_rows.shape[1]):
            row = right_rows[query, slot]
            out.left_rows[count], out.right_rows[count] = left_rows[query], row
            out.distances[count] = distances[query, slot]
            count += np.uint64((row != excluded_row) & (row != NO_ROW) & (count < stop))
    return np.int64(count)  # type: ignore[return-value]


class Matches(NamedTuple):
    left_rows: Array
    right_rows: Array
    distances: Array

    @classmethod
    def concatenate(cls, parts: Iterable[Matches]) -> Matches:
        empty = cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @classmethod
    def from_candidates(cls, parts: Iterable[Candidates]) -> Matches:
        """Sort and deduplicate candidates of width 1."""
        pairs = cls.concatenate(cls(*(array.ravel() for array in part)) for part in parts)
        left_rows, right_rows, distances = pairs
        if not len(left_rows):
            return pairs
        # Single-key sorts, because a lexsort of three keys is several times slower.
        order = np.argsort(distances)
        is_tie = distances[order[1:]] == distances[order[:-1]]
        if is_tie.any():
            distance_ranks = np.cumsum(np.append(False, ~is_tie))
            order = order[np.argsort(distance_ranks * (right_rows.max() + 1) + right_rows[order])]
        min_row = int(left_rows.min())
        keys = (left_rows[order] - min_row).astype(np.min_scalar_type(left_rows.max() - min_row))
        pairs = pairs.take(order[np.argsort(keys, kind="stable")])
        del left_rows, right_rows, distances
        return pairs.take(np.append(True, (np.diff(pairs.left_rows) != 0) | (np.diff(pairs.right_rows) != 0)))

    @classmethod
    def from_top_k(
        cls, left_rows: Array, right_rows: Array, distances: Array, k: int, excluded_rows: Array | None
    ) -> Matches:
        """Return the first k entries of each query's sorted list, other than excluded_rows[query]."""
        if excluded_rows is None and (right_rows[:, -1] != NO_ROW).all():
            return cls(np.repeat(left_rows, right_rows.shape[1]), right_rows.ravel(), distances.ravel())
        capacity = min(len(right_rows) * k, right_rows.size) + 1
        out = cls(np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
        excluded_rows = make_read_only(left_rows[:0] if excluded_rows is None else excluded_rows)
        count = _flatten_top_k(
            make_read_only(left_rows), make_read_only(right_rows), make_read_only(distances), k, excluded_rows, out
        )
        # A view would keep a mostly empty buffer alive.
        return cls(*(array[:count] if 2 * count > capacity else array[:count].copy() for array in out))

    def take(self, indices: Array) -> Matches:
        return Matches(*(array[indices] for array in self))

    def find_ranges(self, left_rows: Array) -> tuple[Array, Array]:
        """Return the index of the first pair of each of `left_rows`, and its pair count."""
        starts = np.searchsorted(self.left_rows, left_rows)
        return starts, np.searchsorted(self.left_rows, left_rows, side="right") - starts

    def select_rows(self, left_rows: Array) -> Matches:
        """Return the pairs of `left_rows`, with each left row replaced by its index in that array."""
        starts, counts = self.find_ranges(left_rows)
        return self.take(expand_ranges(starts, counts))._replace(left_rows=np.repeat(np.arange(len(left_rows)), counts))

    def find_pair_indices(self, left_rows: Array, right_rows: Array, start: int, stop: int) -> Array:
        """Return the indices of those of the given pairs that are present. All left rows must be in start:stop."""
        starts = compute_offsets(np.bincount(self.left_rows - start, minlength=stop - start))
        return _find_in_csr(starts, make_read_only(self.right_rows), left_rows - start, make_read_only(right_rows))

    def compute_ranks(self) -> Array:
        """Return each pair's 1-based rank within its left row."""
        increments = np.ones(len(self.left_rows), np.int32)
        row_starts = np.flatnonzero(self.left_rows[1:] != self.left_rows[:-1]) + 1
        increments[row_starts] -= np.diff(row_starts, prepend=0).astype(np.int32)
        return np.cumsum(increments, out=increments)

    def get_kth_distances(self, row_count: int, k: int | None, default: float) -> Array:
        """Return the k-th distance of each left row below `row_count`, or `default` if it has fewer matches."""
        starts, counts = self.find_ranges(np.arange(row_count))
        is_full = counts >= (k or np.inf)
        kth_distances = np.full(row_count, default)
        kth_distances[is_full] = self.distances[(starts + counts - 1)[is_full]]
        return kth_distances
