"""The collector of each query's k nearest rows so far, sorted by (distance, row).

In the kernels, `top_distances` (float64) and `top_rows` (int64) have shape (query_count, k), and are updated in place.
"""

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, make_read_only, no_nrt_kernel
from netjoin_workers.jit.intrinsics import shift_right
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.collectors import NO_ROW, Candidates, Sink

_PAIRS_PER_FLUSH = 1 << 19
_MAX_LINEAR_SEARCH = 16  # binary search pays only in a longer range


@ir_inline_jit
def _insert_row(top_distances: Array, top_rows: Array, query: np.uint64, distance: float, row: int) -> bool:
    """Insert `row` unless it is already present, and return whether it is among the query's k nearest."""
    one, last = np.uint64(1), np.uint64(top_distances.shape[1] - 1)
    if distance > top_distances[query, last] or (
        distance == top_distances[query, last] and row > top_rows[query, last]
    ):
        return False
    low, slot = np.uint64(0), last
    while slot - low > _MAX_LINEAR_SEARCH:
        middle = (low + slot) >> one
        if top_distances[query, middle] > distance:
            slot = middle
        else:
            low = middle
    while slot > 0 and (
        top_distances[query, slot - one] > distance
        or (top_distances[query, slot - one] == distance and top_rows[query, slot - one] >= row)
    ):
        slot -= one
    if top_rows[query, slot] != row:
        if top_rows[query, slot] != NO_ROW:
            shift_right(top_distances, query, slot, last - slot)
            shift_right(top_rows, query, slot, last - slot)
        top_distances[query, slot], top_rows[query, slot] = distance, row
    return True


@no_nrt_kernel
def _insert_points(
    top_distances: Array,
    top_rows: Array,
    bounds: Array,
    query_indices: Array,
    point_indices: Array,
    distances: Array,
    point_starts: Array,
    row_ids: Array,
) -> None:
    """Insert the rows of each pair's point, and lower the float64 (query_count,) `bounds`.

    `query_indices`, `point_indices` and `distances` have shape (pair_count,). The last two arrays are from `Points`.
    """
    one, k, slot = np.uint64(1), np.uint64(top_distances.shape[1]), np.uint64(0)
    for pair in range(np.uint64(len(query_indices))):
        query, point, distance = np.uint64(query_indices[pair]), np.uint64(point_indices[pair]), distances[pair]
        slot = slot + one if pair > 0 and query_indices[pair - one] == query_indices[pair] else np.uint64(0)
        if distance <= bounds[query]:
            start, stop = np.uint64(point_starts[point]), np.uint64(point_starts[point + one])
            # A tree pushes sorted points to an empty list, so each can be appended without a search.
            can_append = (
                slot < k
                and top_rows[query, slot] == NO_ROW
                and (slot == 0 or top_distances[query, slot - one] < distance)
            )
            if can_append and stop - start == one:
                top_distances[query, slot], top_rows[query, slot] = distance, row_ids[start]
            else:
                for i in range(start, stop):
                    if not _insert_row(top_distances, top_rows, query, distance, row_ids[i]):
                        break
            bounds[query] = min(bounds[query], top_distances[query, k - one])


@no_nrt_kernel
def _merge_lists(top_distances: Array, top_rows: Array, query_indices: Array, rows: Array, distances: Array) -> None:
    """Merge sorted list i of the (list_count, width) `rows` and `distances` into that of query query_indices[i]."""
    for i in range(len(query_indices)):
        query = np.uint64(query_indices[i])
        if top_rows[query, 0] == NO_ROW:
            for j in range(distances.shape[1]):
                top_distances[query, j], top_rows[query, j] = distances[i, j], rows[i, j]
            continue
        for j in range(distances.shape[1]):
            if rows[i, j] == NO_ROW or not _insert_row(top_distances, top_rows, query, distances[i, j], rows[i, j]):
                break


def _create_candidates(left_rows: Array, right_rows: Array, distances: Array) -> Candidates:
    """Return the lists as they are, or as single pairs if they are mostly empty."""
    is_filled = right_rows != NO_ROW
    if 2 * np.count_nonzero(is_filled) > is_filled.size:
        return Candidates(left_rows, right_rows, distances)
    slots = np.flatnonzero(is_filled)
    return Candidates(
        left_rows[slots // right_rows.shape[1]], right_rows.reshape(-1, 1)[slots], distances.reshape(-1, 1)[slots]
    )


class TopK:
    """bounds[query] is an upper bound on the query's k-th distance. No pair beyond it is kept."""

    def __init__(self, bounds: Array, k: int) -> None:
        self.bounds = np.array(bounds, np.float64)
        self.distances = np.full((len(bounds), k), np.inf)
        self.right_rows = np.full((len(bounds), k), NO_ROW)

    @property
    def k(self) -> int:
        return int(self.right_rows.shape[1])

    def push_candidates(self, query_indices: Array, points: Points, point_indices: Array, distances: Array) -> None:
        _insert_points(
            self.distances,
            self.right_rows,
            self.bounds,
            query_indices,
            point_indices,
            distances,
            points.starts,
            points.row_ids,
        )

    def merge(self, query_indices: Array, right_rows: Array, distances: Array, update_bounds: bool = True) -> None:
        """Merge sorted lists, as in `Candidates`, into those of `query_indices`."""
        _merge_lists(self.distances, self.right_rows, *map(make_read_only, (query_indices, right_rows, distances)))
        if update_bounds:
            np.minimum(self.bounds, self.distances[:, -1], out=self.bounds)

    def flush(self, queries: Points, sink: Sink) -> None:
        """Pass each query's list to `sink`, once for each row that the query represents."""
        batch_size = max(_PAIRS_PER_FLUSH // self.k, 1)
        row_queries = np.repeat(np.arange(len(queries)), queries.count_copies())
        for start in range(0, len(row_queries), batch_size):
            batch = slice(start, start + batch_size)
            if len(row_queries) > len(queries):
                right_rows = self.right_rows.take(row_queries[batch], axis=0)
                distances = self.distances.take(row_queries[batch], axis=0)
            else:
                right_rows, distances = self.right_rows[batch], self.distances[batch]
            candidates = _create_candidates(queries.row_ids[batch], right_rows, distances)
            if len(candidates.left_rows):
                sink(candidates)

    def to_candidates(self, left_rows: Array) -> Candidates:
        return _create_candidates(left_rows, self.right_rows, self.distances)
