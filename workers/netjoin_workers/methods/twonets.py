"""A join of two r-nets: both sides are clustered, and each query cell probes data cells in order of centre distance.

A query's distance to any point of a data cell is at least that point's distance to the query cell's centre, minus the
query's own distance to that centre. A query stops once this bound excludes every remaining cell, so the search needs
no links between cells.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np

from netjoin_workers.core.batching import split_range
from netjoin_workers.core.registry import declare_choice, declare_integer
from netjoin_workers.geometry import bounds
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import MethodTraits
from netjoin_workers.methods.local import LocalMethod
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.regrouped import RegroupedShard, choose_cell_rows, estimate_code_bytes, scale_probe_factors
from netjoin_workers.partitioners import PARTITIONERS
from netjoin_workers.partitioners.kmeans import compute_cell_means, find_cells
from netjoin_workers.shards.probe_lists import ProbeLists
from netjoin_workers.shards.shard import Shard

_QUERY_CELL_ROWS = 32  # smaller cells give tighter bounds, but each needs its own ranking of the data cells
_QUERIES_PER_BATCH = 8192  # bounds the size of the rankings
_RANK_GROWTH = 4  # each round probes up to this multiple of the last round's rank; radii tighten between rounds
_CELLS_PER_PROBE = 3  # data cells per unit of probe_factor


class CellRanking(NamedTuple):
    """For each query cell, the data cells in order of centre distance, with lower bounds."""

    query_cells: Array  # (query_count,)
    centre_distances: Array  # (query_count,): from each query to its cell's centre, rounded up
    data_cells: Array  # (query_cell_count, data_cell_count)
    lower_bounds: Array  # the same shape: from the query cell's centre to any point of that data cell, rounded down


def rank_data_cells(queries: Array, query_cells: Array, index: RegroupedShard) -> CellRanking:
    """Rank the cells of `index` for each query cell."""
    query_centres = compute_cell_means(queries, query_cells, int(query_cells.max()) + 1, queries.shape[1])
    data_centres = index.centroids.centres
    residuals = np.subtract(queries, query_centres[query_cells], dtype=np.float64)
    products = bounds.compute_products(data_centres, query_centres)
    data_cells = np.argsort(bounds.compute_half_norms(data_centres) - products.T, axis=1)
    pivots = bounds.find_pivots(query_centres, data_centres, products)
    lower_bounds = bounds.compute_lower_bounds(products, data_centres, index.cell_regions, pivots)
    return CellRanking(
        query_cells=query_cells,
        centre_distances=np.linalg.norm(residuals, axis=1) * (1 + 1e-6),
        data_cells=data_cells,
        lower_bounds=np.take_along_axis(lower_bounds.T, data_cells, axis=1),
    )


@dataclass(frozen=True, kw_only=True)
class TwoNets(LocalMethod):
    """Clusters both the queries and the data, and prunes pairs of cells."""

    cell_rows: int = declare_integer(96, 1, 4096)  # of a data cell
    seeds: str = declare_choice("rnet", PARTITIONERS)  # the partitioner that initialises both nets

    name = "twonets"
    supports_small_groups = False

    @property
    @override
    def traits(self) -> MethodTraits:
        return MethodTraits(needs_bounds=False, needs_cells=False, supports_symmetric_pairs=False)

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        cell_count = row_count / choose_cell_rows(row_count, self.cell_rows)
        return estimate_code_bytes(row_count, cell_count, dimensions) + 24 * cell_count**2

    def assign_cells(self, rows: Array, cell_rows: int, is_thorough: bool) -> Array:
        """Cluster `rows`, and return each row's cell."""
        cell_rows = choose_cell_rows(len(rows), cell_rows)
        return find_cells(rows, cell_rows, PARTITIONERS[self.seeds], np.random.default_rng(0), is_thorough)

    def build_index(self, shard: Shard) -> RegroupedShard:
        rows = shard.coordinates[:, : shard.coarse_dimensions]
        return RegroupedShard.from_shard(shard, self.assign_cells(rows, self.cell_rows, is_thorough=True))

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        self.search_shard(join, query_indices, np.full(len(query_indices), np.inf))

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        index = join.get_or_build_index(self, self.build_index)
        max_probes = 1 + _CELLS_PER_PROBE * scale_probe_factors(join, query_indices, probe_factors)
        for batch in split_range(len(query_indices), _QUERIES_PER_BATCH):
            self._search_batch(join, index, query_indices[batch], max_probes[batch])

    def _search_batch(self, join: LocalJoin, index: RegroupedShard, query_indices: Array, max_probes: Array) -> None:
        """Probe up to max_probes[i] data cells for query_indices[i], in rounds of increasing rank."""
        queries = join.queries.get_shard_coordinates(join.shard_id, query_indices, index.coarse_dimensions)
        query_cells = self.assign_cells(queries, _QUERY_CELL_ROWS, is_thorough=False)
        _, centre_distances, data_cells, lower_bounds = rank_data_cells(queries, query_cells, index)
        batch_positions = np.empty(len(join.queries), np.int64)
        batch_positions[query_indices] = np.arange(len(query_indices))

        def select_probes(
            ranks: slice, _join: LocalJoin, active_indices: Array, _coordinates: Array, search_radii: Array
        ) -> ProbeLists:
            positions = batch_positions[active_indices]
            centre_radii = join.radius_scale * search_radii + centre_distances[positions]
            is_in_range = lower_bounds[query_cells[positions], ranks] <= centre_radii[:, None]
            is_in_budget = np.arange(index.cell_count)[ranks] < max_probes[positions, None]
            probe_queries, rank_offsets = np.nonzero(is_in_range & is_in_budget)
            probe_cells = data_cells[query_cells[positions[probe_queries]], ranks.start + rank_offsets]
            return index.build_probe_lists(probe_queries, probe_cells)

        start, stop = 0, 1
        while start < index.cell_count:
            centre_radii = join.radius_scale * join.compute_search_radius(query_indices) + centre_distances
            is_active = (lower_bounds[:, start:].min(axis=1)[query_cells] <= centre_radii) & (start < max_probes)
            index.search_cells(join, query_indices[is_active], partial(select_probes, slice(start, stop)), stop - start)
            start, stop = stop, min(stop * _RANK_GROWTH, index.cell_count)
