"""Probe lists: for each cell, the queries that scan it."""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets, expand_ranges
from netjoin_workers.jit import Array, kernel
from netjoin_workers.jit.intrinsics import MASK_LANES, compute_threshold_mask, count_trailing_zeros


class ProbeLists(NamedTuple):
    """In CSR form: query_indices[starts[cell] : starts[cell + 1]] are the queries that probe `cell`."""

    starts: Array  # int64 (cell_count + 1,)
    query_indices: Array  # int32 (probe_count,)

    def count_pairs(self, cell_starts: Array) -> int:
        """Return the number of (query, point) pairs in the probed cells."""
        return int(np.diff(self.starts) @ np.diff(cell_starts))


@kernel
def _select_probes(values: Array, factor: np.float32, cell_costs: Array, thresholds: Array) -> ProbeLists:
    """Return the probes with factor * values[cell, query] + cell_costs[cell] <= thresholds[query], all float32."""
    starts, query_indices = np.empty(len(values) + 1, np.int64), np.empty(values.size + 1, np.int32)
    count, vectorised_count = np.uint64(0), values.shape[1] // MASK_LANES * MASK_LANES
    starts[0] = 0
    for cell in range(len(values)):
        for first_query in range(0, vectorised_count, MASK_LANES):
            mask = compute_threshold_mask(values, cell, first_query, factor, cell_costs[cell], thresholds)
            while mask:
                query_indices[count] = first_query + count_trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                count += np.uint64(1)
        for query in range(vectorised_count, values.shape[1]):
            query_indices[count] = query
            count += np.uint64(factor * values[cell, query] + cell_costs[cell] <= thresholds[query])
        starts[cell + 1] = count
    return ProbeLists(starts, query_indices[: np.int64(count)])


def select_probes(costs: Array, thresholds: Array) -> ProbeLists:
    """Return the probes with costs[cell, query] <= thresholds[query]."""
    return _select_probes(costs, np.float32(1), np.zeros(len(costs), np.float32), thresholds)


def select_probes_by_products(products: Array, cell_costs: Array, thresholds: Array) -> ProbeLists:
    """Return the probes with cell_costs[cell] - products[cell, query] <= thresholds[query]."""
    return _select_probes(products, np.float32(-1), np.array(cell_costs), thresholds)


def select_probes_by_key(keys: Array, min_keys: Array, max_keys: Array) -> ProbeLists:
    """Return the probes with min_keys[cell] <= keys[query] <= max_keys[cell]."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    starts = np.searchsorted(keys[order], min_keys)
    counts = np.searchsorted(keys[order], max_keys, side="right") - starts
    return ProbeLists(compute_offsets(counts), order[expand_ranges(starts, counts)])


def group_queries_by_cell(cells: Array, cell_count: int) -> ProbeLists:
    """Return the lists in which each query probes only cells[query]."""
    all_cells = np.arange(cell_count, dtype=np.min_scalar_type(cell_count))  # narrow keys sort in linear time
    return select_probes_by_key(cells.astype(all_cells.dtype), all_cells, all_cells)
