"""Support for methods that assign a shard's points to cells of their own, and search those with the scan."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from netjoin_workers import backends
from netjoin_workers.core.batching import split_array
from netjoin_workers.jit import Array
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.scan import exact
from netjoin_workers.shards.probe_lists import ProbeLists, group_queries_by_cell
from netjoin_workers.shards.shard import Shard

_MAX_CELL_COUNT = 1024  # a target for one shard, because the bounds between its cells are a square matrix
_PROBES_PER_BATCH = 1 << 19
_SECONDARY_PROBE_SCALE = 0.3  # a shard other than the primary holds fewer of a query's neighbours
_BYTES_PER_CELL_PAIR = 8  # two float32 matrices of `Regions`


def choose_cell_rows(row_count: int, target_cell_rows: int) -> int:
    """Return `target_cell_rows`, raised if necessary to limit the number of cells."""
    return max(target_cell_rows, row_count // _MAX_CELL_COUNT + 1)


def estimate_code_bytes(row_count: int, cell_count: float, dimensions: int) -> float:
    return backends.select_backend().estimate_code_bytes(row_count, cell_count, dimensions)


def scale_probe_factors(join: LocalJoin, query_indices: Array, probe_factors: Array) -> Array:
    """Return the probe factors for this shard, which are lower for queries whose primary shard it is not."""
    is_primary = join.queries.primary_shards[query_indices] == join.shard_id
    return np.where(is_primary, probe_factors, _SECONDARY_PROBE_SCALE * probe_factors)


@dataclass(frozen=True)
class RegroupedShard(Shard):
    """A view of a shard that shares its points and coordinates, but has its own cells and codes."""

    @classmethod
    def from_shard(cls, shard: Shard, cells: Array) -> RegroupedShard:
        """Return the view in which point i is in cells[i]. The cells must be numbered consecutively from 0."""
        view = cls(shard.transform, shard.side, shard.points, cells.astype(np.int32), shard.leaf, is_clustered=True)
        view.cache.coordinates_and_errors = shard.coordinates_and_errors
        return view

    @property
    @override
    def cell_order(self) -> Array:
        return np.argsort(self.cells.astype(np.min_scalar_type(self.cell_count)), kind="stable")

    @property
    def nbytes(self) -> int:
        """The bytes that the view adds to its shard."""
        region_bytes = 0 if self.cache.cell_regions is None else _BYTES_PER_CELL_PAIR * self.cell_count**2
        return int(self.cells.nbytes + region_bytes + self.cache.count_index_bytes())

    def search_cells(
        self, join: LocalJoin, query_indices: Array, select_cells: exact.CellSelector, max_cells_per_query: int
    ) -> None:
        """Push every pair within the search radius in the cells that `select_cells` returns."""
        regrouped_join = replace(join, regrouped_shard=self)
        for batch in split_array(query_indices, _PROBES_PER_BATCH // max_cells_per_query):
            exact.search_shard(regrouped_join, batch, select_cells)

    def build_probe_lists(self, batch_indices: Array, cells: Array) -> ProbeLists:
        """Return the lists in which query batch_indices[i] probes cells[i], once. `batch_indices` must ascend."""
        starts, order = group_queries_by_cell(cells, self.cell_count)
        batch_indices, cells = batch_indices.astype(np.int32)[order], cells[order]
        is_distinct = (np.diff(batch_indices, prepend=-1) != 0) | (np.diff(cells, prepend=-1) != 0)
        return ProbeLists(np.append(0, np.cumsum(is_distinct))[starts], batch_indices[is_distinct])
