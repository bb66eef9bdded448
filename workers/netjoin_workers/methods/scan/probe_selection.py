"""Adaptive selection of the cells that each query probes, in place of a fixed nprobe.

A cell's excess is its cost minus that of the query's primary cell, divided by the query's k-th key. The cell is probed
if excess * sqrt(its rank among the query's cells) <= probe_factor. On real data sets this scans a fifth to a third less
than a fixed number of probes, and far less than a fixed excess, which spends everything on the hardest queries.
Ranks come from a histogram of excess / probe_factor for each query, with logarithmic bins.
"""

from typing import NamedTuple

import numpy as np

from netjoin_workers.jit import Array, kernel
from netjoin_workers.shards.probe_lists import ProbeLists, select_probes_by_products

_BIN_COUNT = 64
_BIN_SHIFT = 20  # the bits of a float32, shifted by this, count eighths of a doubling
_BIN_OFFSET = (int(np.float32(1).view(np.int32)) >> _BIN_SHIFT) - _BIN_COUNT
# The lower edge of each bin, and finally 1. Bin 0 also holds everything below its edge.
_BIN_EDGES = (np.arange(_BIN_OFFSET, _BIN_OFFSET + _BIN_COUNT + 1, dtype=np.int32) << _BIN_SHIFT).view(np.float32)
_PROPOSALS_PER_UPDATE = 10  # for the mean query: updating the cutoffs costs time, but keeps proposals small
_FORWARDING_MARGIN_BINS = 5
# Positive and finite in float32.
_MIN_COST_RANGE = 1e-30
_MAX_COST_RANGE = 1e37


class ProposedProbes(NamedTuple):
    """The probes of one shard that may yet be accepted."""

    probe_lists: ProbeLists
    bins: Array  # uint8 (probe_count,)


@kernel
def _bin_probes(
    probe_lists: ProbeLists,
    products: Array,
    cell_costs: Array,
    base_costs: Array,
    cost_ranges: Array,
    query_indices: Array,
    histograms: Array,
) -> ProposedProbes:
    """Add each probe to the uint16 (query_count, _BIN_COUNT) `histograms`, and return the probes by query index.

    `probe_lists` holds indices into `query_indices`, which also index the float32 `base_costs` and `cost_ranges`, and
    the columns of the float32 (cell_count, len(query_indices)) `products`.
    """
    probe_queries = np.empty(len(probe_lists.query_indices), np.int32)
    bins = np.empty(len(probe_lists.query_indices), np.uint8)
    for cell in range(len(products)):
        for probe in range(np.uint64(probe_lists.starts[cell]), np.uint64(probe_lists.starts[cell + 1])):
            i = np.uint32(probe_lists.query_indices[probe])
            fraction = np.float32((cell_costs[cell] - products[cell, i] - base_costs[i]) / cost_ranges[i])
            bin = np.uint8(min(max((int(fraction.view(np.int32)) >> _BIN_SHIFT) - _BIN_OFFSET, 0), _BIN_COUNT - 1))
            probe_queries[probe], bins[probe] = query_indices[i], bin
            histograms[np.uint64(query_indices[i]), bin] += 1
    return ProposedProbes(ProbeLists(probe_lists.starts, probe_queries), bins)


@kernel
def _lower_cutoffs(histograms: Array, bin_edges: Array, cutoffs: Array) -> None:
    """Write to the uint8 (query_count,) `cutoffs` the first bin in which excess * sqrt(rank) can be too large."""
    for query in range(len(histograms)):
        rank = 0
        for bin in range(_BIN_COUNT):
            rank += histograms[query, bin]
            if rank * bin_edges[bin + 1] * bin_edges[bin + 1] > 1:
                cutoffs[query] = max(bin, 1)
                break


@kernel
def _filter_probes(proposal: ProposedProbes, cutoffs: Array) -> ProbeLists:
    """Return the probes whose bins are below the uint8 (query_count,) `cutoffs`."""
    (proposed_starts, proposed_queries), bins = proposal
    starts, query_indices = np.empty(len(proposed_starts), np.int64), np.empty(len(proposed_queries) + 1, np.int32)
    starts[0], count = 0, 0
    for cell in range(len(starts) - 1):
        for probe in range(proposed_starts[cell], proposed_starts[cell + 1]):
            query = query_indices[count] = proposed_queries[probe]
            count += bins[probe] < cutoffs[query]
        starts[cell + 1] = count
    return ProbeLists(starts, query_indices[:count])


@kernel
def _mark_queries(proposal: ProposedProbes, cutoffs: Array, margin: int, mask: Array) -> None:
    """Set the bool (query_count,) `mask` for the queries with a probe more than `margin` bins below their cutoff."""
    for probe in range(len(proposal.bins)):
        query = proposal.probe_lists.query_indices[probe]
        mask[query] |= proposal.bins[probe] < max(cutoffs[query] - margin, 1)


class ProbeSelector:
    """Takes proposals shard by shard. Ranks only grow, so each query's cutoff only falls."""

    def __init__(self, primary_costs: Array, cost_ranges: Array) -> None:
        """`cost_ranges` is each query's k-th key times its probe factor."""
        self._primary_costs = primary_costs
        self._cost_ranges = np.clip(cost_ranges, _MIN_COST_RANGE, _MAX_COST_RANGE).astype(np.float32)
        self._histograms = np.zeros((len(primary_costs), _BIN_COUNT), np.uint16)
        self._cutoffs = np.full(len(primary_costs), _BIN_COUNT, np.uint8)  # the first bin that is not probed
        self._proposals_since_update = 0

    def propose_probes(
        self, query_indices: Array, products: Array, cell_costs: Array, half_norms: Array
    ) -> ProposedProbes:
        base_costs = self._primary_costs[query_indices] - half_norms
        cost_ranges = self._cost_ranges[query_indices]
        thresholds = base_costs + cost_ranges * _BIN_EDGES[self._cutoffs[query_indices]]
        probe_lists = select_probes_by_products(products, cell_costs, thresholds)
        proposal = _bin_probes(
            probe_lists, products, cell_costs, base_costs, cost_ranges, query_indices, self._histograms
        )
        self._proposals_since_update += len(proposal.bins)
        if self._proposals_since_update > _PROPOSALS_PER_UPDATE * len(self._cutoffs):
            self.update_cutoffs()
        return proposal

    def update_cutoffs(self) -> None:
        """Call this after the last proposal, and before either method below."""
        _lower_cutoffs(self._histograms, _BIN_EDGES, self._cutoffs)
        self._proposals_since_update = 0

    def accept_probes(self, proposal: ProposedProbes, query_mask: Array) -> ProbeLists:
        """Return the probes below the cutoffs, of the queries in the bool `query_mask`."""
        return _filter_probes(proposal, self._cutoffs * query_mask)

    def mark_worth_forwarding(self, proposal: ProposedProbes, query_mask: Array) -> None:
        """Set `query_mask` for the queries that would probe one of these cells even at a much lower probe factor."""
        _mark_queries(proposal, self._cutoffs, _FORWARDING_MARGIN_BINS, query_mask)
