"""Multi-probe LSH and Dolphinn, which differ only in their tables. Both are approximate; the scan is their fallback."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np

from netjoin_workers.core.registry import declare_choice, declare_integer
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import MethodTraits
from netjoin_workers.methods.hashing.tables import CELLS_PER_BUCKET, CentroidTable, HashTable, Table
from netjoin_workers.methods.local import LocalMethod
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.regrouped import RegroupedShard, choose_cell_rows, estimate_code_bytes, scale_probe_factors
from netjoin_workers.partitioners import dolphinn
from netjoin_workers.partitioners.kmeans import find_cells
from netjoin_workers.partitioners.pstable_hash import PStableHash
from netjoin_workers.shards.probe_lists import ProbeLists
from netjoin_workers.shards.shard import Shard

_KEY_BITS = 60  # of an int64 key, divided among its hashes
_INITIAL_BUCKETS = 0.5  # probed first, to give a query its initial bound
_BUCKETS_PER_PROBE = 3  # per unit of probe_factor, over all tables


@dataclass(frozen=True, kw_only=True)
class HashingMethod(LocalMethod):
    """A method that probes buckets in one or more tables per shard."""

    bucket_rows: int = declare_integer(128, 1, 4096)

    supports_small_groups = False
    has_exact_search = False
    has_approximate_range_search = True

    @property
    @override
    def traits(self) -> MethodTraits:
        return MethodTraits()

    @property
    def table_count(self) -> int:
        return 1

    @override
    def estimate_index_bytes(self, row_count: int, dimensions: int) -> float:
        cell_count = min(CELLS_PER_BUCKET * row_count / choose_cell_rows(row_count, self.bucket_rows), row_count)
        return self.table_count * (24 * row_count + estimate_code_bytes(row_count, cell_count, dimensions))

    @abstractmethod
    def fit_table(self, shard: Shard, rows: Array, bucket_rows: int, rng: np.random.Generator) -> Table:
        """Return a table over `rows`, the shard's leading coordinates, with buckets of about `bucket_rows` rows."""

    def build_table(self, table_index: int, shard: Shard) -> Table:
        rows = shard.coordinates[:, : shard.coarse_dimensions]
        bucket_rows = choose_cell_rows(len(shard.points), self.bucket_rows)
        return self.fit_table(shard, rows, bucket_rows, np.random.default_rng(table_index))

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        tables = [
            join.get_or_build_index((self, table_index), partial(self.build_table, table_index))
            for table_index in range(self.table_count)
        ]
        min_buckets = (1 + 2 * join.collector.k) / self.bucket_rows
        total_buckets = _BUCKETS_PER_PROBE * scale_probe_factors(join, query_indices, probe_factors) + min_buckets
        bucket_budgets = np.minimum(total_buckets / len(tables), tables[0].cells.cell_count)
        # A query's own bucket goes first, so that the others are scanned against a bound.
        needs_bound = np.isinf(join.bounds[query_indices]) & (bucket_budgets > 2 * _INITIAL_BUCKETS)
        _probe_table(join, tables[0], query_indices[needs_bound], _INITIAL_BUCKETS)
        for table in tables:
            _probe_table(join, table, query_indices, bucket_budgets)


def _probe_table(join: LocalJoin, table: Table, query_indices: Array, bucket_budgets: Array | float) -> None:
    """Scan about bucket_budgets[i] buckets of `table` for query_indices[i]."""
    budgets_by_query = np.zeros(len(join.queries))
    budgets_by_query[query_indices] = bucket_budgets

    def select_probes(_join: LocalJoin, batch_indices: Array, coordinates: Array, _search_radii: Array) -> ProbeLists:
        return table.select_probes(coordinates[:, : table.cells.coarse_dimensions], budgets_by_query[batch_indices])

    table.cells.search_cells(
        join, query_indices, select_probes, table.estimate_entries_per_query(budgets_by_query.max())
    )


@dataclass(frozen=True, kw_only=True)
class LSH(HashingMethod):
    """Several hash tables. In each, a query probes its own bucket, then those across the nearest boundaries."""

    tables: int = declare_integer(6, 1, 32)
    hashes: int = declare_integer(8, 1, _KEY_BITS // 2)  # in each table's key

    name = "lsh"

    @property
    @override
    def table_count(self) -> int:
        return self.tables

    @override
    def fit_table(self, shard: Shard, rows: Array, bucket_rows: int, rng: np.random.Generator) -> Table:
        hash_function = PStableHash.fit(rows, self.hashes, _KEY_BITS // self.hashes, bucket_rows, rng)
        return HashTable.from_shard(shard, hash_function, bucket_rows)


@dataclass(frozen=True, kw_only=True)
class Dolphinn(HashingMethod):
    """One hypercube. A query probes its own vertex, then the others by Hamming distance.

    With `refine`, Lloyd iterations move each point to the vertex with the nearest mean, and queries probe by mean too.
    """

    refine: bool = declare_choice(False)

    name = "dolphinn"

    @override
    def fit_table(self, shard: Shard, rows: Array, bucket_rows: int, rng: np.random.Generator) -> Table:
        if self.refine:
            return CentroidTable(
                RegroupedShard.from_shard(shard, find_cells(rows, bucket_rows, dolphinn.select_seeds, rng))
            )
        return HashTable.from_shard(shard, dolphinn.fit_hypercube(rows, bucket_rows, rng), bucket_rows)
