"""Scan kernels: each cell's points meet the queries that probe it, one group of queries at a time, in either codec."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from netjoin_workers.backends.base import MAX_KEY, QueryBatch
from netjoin_workers.backends.cpu import float32, int8, microkernel
from netjoin_workers.backends.cpu.candidate_lists import MIN_KEY, insert_entry
from netjoin_workers.backends.cpu.codec import Hits, PackedPoints
from netjoin_workers.core.predicates import is_eligible
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.jit.numba_internals import NO_REFERENCE_COUNTING
from netjoin_workers.shards.probe_lists import ProbeLists

_WARM_UP_POINTS = 64  # a multiple of every panel size
_FILTER_OPTIONS: Any = {"error_model": "numpy", **NO_REFERENCE_COUNTING}


class PairFilter(NamedTuple):
    """The predicates and ranks that hits must satisfy, by query and by slot. See `Backend.search_range`."""

    comparison_masks: Array
    query_keys: Array
    point_keys: Array
    query_ranks: Array  # empty if there are no ranks
    point_ranks: Array  # descending within each cell


def create_pair_filter(queries: QueryBatch, point_keys: Array, point_ranks: Array | None = None) -> PairFilter:
    return PairFilter(
        queries.predicates.comparison_masks,
        make_read_only(queries.predicate_keys),
        make_read_only(point_keys),
        np.empty(0) if queries.ranks is None else queries.ranks,
        np.empty(0) if point_ranks is None else point_ranks,
    )


def allocate_hits(packed: PackedPoints, batch_size: int) -> Hits:
    """Return buffers for `batch_size` hits and those of one more group of queries."""
    group_size = float32.GROUP_QUERIES if packed.codes.dtype == np.float32 else microkernel.GROUP_QUERIES
    capacity = batch_size + group_size * int(np.diff(packed.cell_starts).max())
    return Hits(np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty(capacity, np.float32))


def _allocate_workspace(query_codes: Array, packed: PackedPoints) -> tuple[Array, ...]:
    """Return the codec's buffers. The length of the first is the number of queries in a group."""
    raise TypeError("_allocate_workspace can be called only from a kernel.")


def _filter_by_threshold(*arguments: Any) -> int:
    """Append the pairs whose scores pass their thresholds to `hits` at `hit_count`, and return the new count.

    The pairs are those of query_indices[group_start:group_stop] and the points point_start:point_stop of `cell`. That
    range may be widened to complete panels.
    """
    raise TypeError("_filter_by_threshold can be called only from a kernel.")


@overload(_allocate_workspace, strict=False)
def _select_allocator(query_codes: Any, packed: Any) -> Any:
    return float32.allocate_workspace if query_codes.dtype == types.float32 else int8.allocate_workspace


@overload(_filter_by_threshold, strict=False, jit_options=_FILTER_OPTIONS)
def _select_filter(query_codes: Any, *others: Any) -> Any:
    return float32.filter_by_threshold if query_codes.dtype == types.float32 else int8.filter_by_threshold


@kernel
def scan_range(
    query_codes: Array,
    thresholds: Array,
    probe_lists: ProbeLists,
    packed: PackedPoints,
    pair_filter: PairFilter,
    hits: Hits,
    batch_size: int,
    probe: int,
) -> tuple[int, int, int]:
    """Write about `batch_size` eligible pairs to `hits`, starting from entry `probe` of the probe lists.

    `query_codes` is (query_count, word_count) and `thresholds` is float64 (query_count,); a threshold of 0 cancels its
    query. Returns the next probe, the hit count and the number of pairs scored. `hits.scores` is left undefined.
    """
    workspace, hit_count, scored_count = _allocate_workspace(query_codes, packed), 0, 0
    query_indices = probe_lists.query_indices
    comparison_masks, query_keys, point_keys, query_ranks, point_ranks = pair_filter
    for cell in range(len(probe_lists.starts) - 1):
        first_slot, stop_slot = packed.cell_starts[cell], packed.cell_starts[cell + 1]
        skipped = 0  # the cell's leading points, which outrank every query of the group
        while probe < probe_lists.starts[cell + 1]:
            group_stop = min(probe + len(workspace[0]), probe_lists.starts[cell + 1])
            max_rank, is_active = -np.inf, False
            for i in range(probe, group_stop):
                is_active |= thresholds[query_indices[i]] > 0
            if len(point_ranks):
                for i in range(probe, group_stop):
                    max_rank = max(max_rank, query_ranks[query_indices[i]])
                while skipped > 0 and point_ranks[first_slot + skipped - 1] <= max_rank:
                    skipped -= 1
                while first_slot + skipped < stop_slot and point_ranks[first_slot + skipped] > max_rank:
                    skipped += 1
            if is_active and first_slot + skipped < stop_slot:
                unfiltered_count = _filter_by_threshold(
                    query_codes,
                    thresholds,
                    query_indices,
                    probe,
                    group_stop,
                    packed,
                    cell,
                    skipped,
                    stop_slot - first_slot,
                    workspace,
                    hits,
                    hit_count,
                )
                scored_count += (group_stop - probe) * (stop_slot - first_slot - skipped)
                for i in range(hit_count, unfiltered_count):
                    query, slot = hits.query_indices[i], hits.slots[i]
                    hits.query_indices[hit_count], hits.slots[hit_count] = query, slot
                    is_kept = is_eligible(comparison_masks, query_keys, query, point_keys, slot)
                    if len(point_ranks):
                        is_kept |= is_eligible(comparison_masks, point_keys, slot, query_keys, query)
                        is_kept &= point_ranks[slot] <= query_ranks[query]
                    hit_count += is_kept
            probe = group_stop
            if hit_count >= batch_size:
                return probe, hit_count, scored_count
    return probe, hit_count, scored_count


@kernel
def scan_top_k(
    query_codes: Array,
    thresholds: Array,
    probe_lists: ProbeLists,
    packed: PackedPoints,
    pair_filter: PairFilter,
    hits: Hits,
    rounding_bias: float,
    key_per_score: float,
    list_indices: Array,
    entries: Array,
    first_id: int,
) -> None:
    """Insert each query's lowest scores into entries[list_indices[query]], and lower its threshold to match.

    `query_codes` is (query_count, word_count), `thresholds` is float64 (query_count,), and `entries` is float64
    (list_count, length). An entry's key is (score - rounding_bias) * key_per_score, and its ID is first_id + slot.
    """
    workspace, last, score_per_key = _allocate_workspace(query_codes, packed), entries.shape[1] - 1, 1 / key_per_score
    comparison_masks, query_keys, point_keys, _, _ = pair_filter
    for cell in range(len(probe_lists.starts) - 1):
        for probe in range(probe_lists.starts[cell], probe_lists.starts[cell + 1], len(workspace[0])):
            group_stop = min(probe + len(workspace[0]), probe_lists.starts[cell + 1])
            cell_size, point_start = packed.cell_starts[cell + 1] - packed.cell_starts[cell], 0
            # Every point passes while a list is empty, so a few points go first to set a threshold for the rest.
            is_empty = entries[list_indices[probe_lists.query_indices[probe]], last] > MAX_KEY / 2
            point_stop = _WARM_UP_POINTS if is_empty else cell_size
            while point_start < cell_size:
                point_stop = min(point_stop, cell_size)
                hit_count = _filter_by_threshold(
                    query_codes,
                    thresholds,
                    probe_lists.query_indices,
                    probe,
                    group_stop,
                    packed,
                    cell,
                    point_start,
                    point_stop,
                    workspace,
                    hits,
                    0,
                )
                for i in range(hit_count):
                    query, slot = np.uint32(hits.query_indices[i]), hits.slots[i]
                    if hits.scores[i] < thresholds[query] and is_eligible(
                        comparison_masks, query_keys, query, point_keys, slot
                    ):
                        list_index = list_indices[query]
                        key = max(hits.scores[i] - rounding_bias, MIN_KEY) * key_per_score
                        insert_entry(entries, list_index, key, first_id + slot)
                        thresholds[query] = entries[list_index, last] * score_per_key + rounding_bias
                point_start, point_stop = point_stop, 2 * point_stop
