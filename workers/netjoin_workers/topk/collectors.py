"""Collectors receive a local join's pairs (FAISS's result handlers), and keep the k nearest or all within a radius."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, override

import numpy as np

from netjoin_workers.core.ragged import expand_ranges
from netjoin_workers.jit import Array
from netjoin_workers.spaces.points import Points

NO_ROW = np.iinfo(np.int64).max
COPY_DISTANCE = -np.inf  # marks the link from a row to the first row that is identical to it
_ROW_PAIRS_PER_BATCH = 1 << 17


class Candidates(NamedTuple):
    """Left row left_rows[i] has the neighbours right_rows[i] at distances[i], padded with NO_ROW."""

    left_rows: Array  # int64 (row_count,)
    right_rows: Array  # int64 (row_count, width)
    distances: Array  # float64 (row_count, width)


type Sink = Callable[[Candidates], None]


class Collector(Protocol):
    bounds: Array  # no pair beyond bounds[query] is kept

    @property
    def k(self) -> int:
        """The maximum number of neighbours of a query, or 0 for no limit."""

    def push_candidates(self, query_indices: Array, points: Points, point_indices: Array, distances: Array) -> None:
        """Record that query query_indices[i] is at distances[i] from point point_indices[i]."""

    def flush(self, queries: Points, sink: Sink) -> None:
        """Pass any buffered pairs to `sink`."""


class RangeCollector:
    """Buffers nothing: each pair of points is expanded to its pairs of rows, and passed to the sink."""

    k = 0

    def __init__(self, bounds: Array, queries: Points, sink: Sink) -> None:
        self.bounds = bounds
        self._queries = queries
        self._sink = sink

    def push_candidates(self, query_indices: Array, points: Points, point_indices: Array, distances: Array) -> None:
        in_range = distances <= self.bounds[query_indices]
        if in_range.any():
            self._emit_point_pairs(query_indices[in_range], points, point_indices[in_range], distances[in_range])

    def _emit_point_pairs(self, query_indices: Array, points: Points, point_indices: Array, distances: Array) -> None:
        queries = self._queries
        left_starts = queries.starts[query_indices]
        right_starts = points.starts[point_indices]
        right_counts = points.starts[point_indices + 1] - right_starts
        row_pair_counts = (queries.starts[query_indices + 1] - left_starts) * right_counts
        if row_pair_counts.max() == 1:
            return self._emit_row_pairs(queries.row_ids[left_starts], points.row_ids[right_starts], distances)
        ends = np.cumsum(row_pair_counts)
        for start in range(0, int(ends[-1]), _ROW_PAIRS_PER_BATCH):
            row_pairs = np.arange(start, min(start + _ROW_PAIRS_PER_BATCH, ends[-1]))
            pairs = np.searchsorted(ends, row_pairs, side="right")
            offsets = row_pairs - (ends[pairs] - row_pair_counts[pairs])
            left_offsets, right_offsets = np.divmod(offsets, right_counts[pairs])
            left_rows = queries.row_ids[left_starts[pairs] + left_offsets]
            right_rows = points.row_ids[right_starts[pairs] + right_offsets]
            self._emit_row_pairs(left_rows, right_rows, distances[pairs])

    def _emit_row_pairs(self, left_rows: Array, right_rows: Array, distances: Array) -> None:
        self._sink(Candidates(left_rows, right_rows[:, None], distances[:, None]))

    def flush(self, queries: Points, sink: Sink) -> None:
        pass


class DuplicateLinkCollector(RangeCollector):
    """For deduplication: links each row only to earlier rows, and an identical row only to the first of its copies."""

    @override
    def _emit_point_pairs(self, query_indices: Array, points: Points, point_indices: Array, distances: Array) -> None:
        left_rows = self._queries.row_ids[self._queries.starts[query_indices]]
        right_rows = points.row_ids[points.starts[point_indices]]
        is_earlier = right_rows < left_rows
        self._emit_row_pairs(left_rows[is_earlier], right_rows[is_earlier], distances[is_earlier])
        self_matches = point_indices[right_rows == left_rows]  # every point matches itself once
        starts = points.starts[self_matches]
        copy_counts = points.starts[self_matches + 1] - starts - 1
        copy_rows = points.row_ids[expand_ranges(starts + 1, copy_counts)]
        first_rows = np.repeat(points.row_ids[starts], copy_counts)
        self._emit_row_pairs(copy_rows, first_rows, np.full(len(copy_rows), COPY_DISTANCE))
