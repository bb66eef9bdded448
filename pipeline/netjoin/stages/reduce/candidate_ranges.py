"""Range partitioning of a range join's candidates, where one reducer has more than a task can sort."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin_workers.topk.collectors import Candidates

_SAMPLES_PER_RANGE = 64
_ROW_START = complex(-np.inf, -1)  # sorts before every pair of a left row
_OVERFLOW_FACTOR = 1.5  # of `max_pairs`: fewer candidates do not repay a second shuffle


class CandidateRange(NamedTuple):
    """The candidates of the left rows in [start, stop). The first and last row may have more in adjacent ranges."""

    partition: ShufflePartition
    start: int
    stop: int
    shares_last_row: bool = False

    def read_candidates(self) -> Iterator[Candidates]:
        return (Candidates(**block.gather_columns()) for block in self.partition)


class _Boundaries(NamedTuple):
    """Range i begins at the pair of left row rows[i] that has the sort key sort_keys[i]."""

    rows: Array
    sort_keys: Array


def _compute_sort_keys(candidates: Candidates, selection: Array) -> Array:
    """Return complex keys, which NumPy orders lexicographically: here by distance, then by right row."""
    columns = [candidates.distances[selection, 0], candidates.right_rows[selection, 0]]
    return np.stack(columns, axis=1, dtype=np.float64).view(np.complex128).ravel()


def _sort_boundaries(row_parts: list[Array], sort_key_parts: list[Array]) -> _Boundaries:
    """Return the distinct boundaries, in order."""
    rows, sort_keys = np.concatenate(row_parts), np.concatenate(sort_key_parts)
    order = np.lexsort((sort_keys, rows))
    rows, sort_keys = rows[order], sort_keys[order]
    is_distinct = np.ones(len(rows), bool)
    is_distinct[1:] = (rows[1:] != rows[:-1]) | (sort_keys[1:] != sort_keys[:-1])
    return _Boundaries(rows[is_distinct], sort_keys[is_distinct])


def _sample_row_boundaries(job: JobContext, candidates: CandidateRange, is_large: Array) -> _Boundaries:
    """Return boundaries within the rows in `is_large`, each of which has over `max_pairs` candidates."""
    max_pairs, rng = job.layout.max_pairs, create_rng(job.options.seed, RandomStream.RANGE_BOUNDARIES, candidates.start)
    row_parts, sort_key_parts = [], []
    for block in candidates.read_candidates():
        mask = is_large[block.left_rows - candidates.start]
        mask &= rng.random(len(mask)) * max_pairs < _SAMPLES_PER_RANGE
        if job.options.is_self_join:  # a boundary must be a pair of the result
            mask &= block.left_rows != block.right_rows[:, 0]
        row_parts.append(block.left_rows[mask])
        sort_key_parts.append(_compute_sort_keys(block, mask))
    rows, sort_keys = _sort_boundaries(row_parts, sort_key_parts)
    # A row's first sampled pair is no boundary, so that its first range holds a pair too.
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    is_boundary = (ranks > 0) & (ranks % min(_SAMPLES_PER_RANGE, max_pairs) == 0)
    return _Boundaries(rows[is_boundary], sort_keys[is_boundary])


def _find_boundaries(task: tuple[JobContext, CandidateRange]) -> _Boundaries:
    job, candidates = task
    max_pairs, counts = job.layout.max_pairs, np.zeros(candidates.stop - candidates.start, np.int64)
    for block in candidates.read_candidates():
        counts += np.bincount(block.left_rows - candidates.start, minlength=len(counts))
    is_large = counts > max_pairs
    starts_range = np.diff((np.cumsum(counts) - counts) // max_pairs, prepend=-1) > 0
    rows = candidates.start + np.flatnonzero(starts_range | is_large)
    boundaries = _Boundaries(rows, np.full(len(rows), _ROW_START))
    if not is_large.any():
        return boundaries
    inner = _sample_row_boundaries(job, candidates, is_large)
    return _sort_boundaries([boundaries.rows, inner.rows], [boundaries.sort_keys, inner.sort_keys])


def _send_to_ranges(task: tuple[Shuffle, int, int, _Boundaries, ShufflePartition]) -> MapOutput:
    shuffle, sender, first_range, (rows, sort_keys), partition = task
    candidates = Candidates(**partition.gather_columns())
    range_indices = np.searchsorted(rows, candidates.left_rows, "right") - 1
    # The pairs of a row that spans several ranges now point at the last of those.
    for last in np.flatnonzero((sort_keys != _ROW_START) & (np.bincount(range_indices, minlength=len(rows)) > 0)):
        pair_indices, first = np.flatnonzero(candidates.left_rows == rows[last]), np.searchsorted(rows, rows[last])
        pair_keys = _compute_sort_keys(candidates, pair_indices)
        range_indices[pair_indices] = first + np.searchsorted(sort_keys[first + 1 : last + 1], pair_keys, "right")
    return shuffle.send_rows(sender, first_range + range_indices, candidates._asdict())


def split_large_ranges(executor: Executor, job: JobContext, ranges: list[CandidateRange]) -> list[CandidateRange]:
    """Return the same candidates in ranges of about `max_pairs`. Clearing the candidate shuffle removes these too."""
    max_pairs = job.layout.max_pairs
    large_ranges = [item for item in ranges if item.partition.row_count > _OVERFLOW_FACTOR * max_pairs]
    if not large_ranges:
        return ranges
    all_boundaries = executor.map("split", _find_boundaries, [(job, large_range) for large_range in large_ranges])
    offsets = np.cumsum([0, *(len(boundaries.rows) for boundaries in all_boundaries)]).tolist()
    shuffle = Shuffle(job.store, f"{job.keys.candidates}-ranges", offsets[-1], max_pairs)
    blocks = [
        (offset, boundaries, block)
        for large_range, offset, boundaries in zip(large_ranges, offsets, all_boundaries, strict=False)
        for block in large_range.partition.split(max_pairs)
    ]
    tasks = [(shuffle, sender, *block) for sender, block in enumerate(blocks)]
    partitions = iter(shuffle.collect_partitions(executor, executor.map("shuffle", _send_to_ranges, tasks)))
    new_ranges = [item for item in ranges if item.partition.row_count <= _OVERFLOW_FACTOR * max_pairs]
    for large_range, boundaries in zip(large_ranges, all_boundaries, strict=True):
        for start, stop in pairwise([*boundaries.rows.tolist(), large_range.stop]):
            new_ranges.append(CandidateRange(next(partitions), start, max(stop, start + 1), start == stop))
    return sorted(new_ranges, key=lambda new_range: new_range.start)
