"""The tables that hashing methods probe: hash buckets, or the cells that Lloyd iterations refine them into."""

from typing import NamedTuple, Self

import numpy as np

from netjoin_workers.core.ragged import expand_ranges
from netjoin_workers.geometry.bounds import compute_products
from netjoin_workers.jit import Array
from netjoin_workers.methods.hashing.probe_sequences import compute_probe_sequence
from netjoin_workers.methods.regrouped import RegroupedShard
from netjoin_workers.partitioners.pstable_hash import PStableHash
from netjoin_workers.shards.probe_lists import ProbeLists, select_probes_by_products
from netjoin_workers.shards.shard import Shard

CELLS_PER_BUCKET = 4  # for a bucket of the nominal size; most probed buckets are smaller


class HashTable(NamedTuple):
    """Points sorted by hash key, in cells of equal size: small buckets share a cell, and large ones span several."""

    hash_function: PStableHash
    bucket_keys: Array  # of the non-empty buckets, ascending
    first_cells: Array  # of each bucket
    last_cells: Array  # of each bucket, inclusive
    cells: RegroupedShard

    @classmethod
    def from_shard(cls, shard: Shard, hash_function: PStableHash, bucket_rows: int) -> Self:
        keys = hash_function.compute_keys(shard.coordinates[:, : shard.coarse_dimensions])
        cell_rows = -(-bucket_rows // CELLS_PER_BUCKET)
        order = np.argsort(keys, kind="stable")
        point_cells = np.empty(len(keys), np.int32)
        point_cells[order] = np.arange(len(keys)) // cell_rows
        bucket_keys, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        first_cells = starts // cell_rows
        last_cells = (starts + sizes - 1) // cell_rows
        return cls(hash_function, bucket_keys, first_cells, last_cells, RegroupedShard.from_shard(shard, point_cells))

    def estimate_entries_per_query(self, bucket_budget: float) -> int:
        """Return the size of one query's temporary arrays in `select_probes`."""
        return int(2 * CELLS_PER_BUCKET * bucket_budget) + 2 * len(self.hash_function.origins)

    def select_probes(self, queries: Array, bucket_budgets: Array) -> ProbeLists:
        """Select each query's buckets in multi-probe order, up to its budget in buckets of the nominal size."""
        query_keys, perturbations = self.hash_function.compute_keys_and_perturbations(queries)
        cell_budgets = np.ceil(CELLS_PER_BUCKET * bucket_budgets).astype(np.int64)[:, None]
        is_hamming = self.hash_function.digit_bits == 1
        sequence = compute_probe_sequence(len(self.hash_function.origins), is_hamming, int(cell_budgets.max()))
        probe_keys = query_keys[:, None] + perturbations @ sequence
        buckets = np.minimum(np.searchsorted(self.bucket_keys, probe_keys), len(self.bucket_keys) - 1)
        is_probed = (self.bucket_keys[buckets] == probe_keys) & (np.arange(probe_keys.shape[1]) < cell_budgets)
        cell_counts = np.where(is_probed, (self.last_cells - self.first_cells + 1)[buckets], 0)
        cell_counts = np.diff(np.minimum(cell_counts.cumsum(axis=1), cell_budgets), prepend=0)
        probe_queries = np.repeat(np.arange(len(queries)), cell_counts.sum(axis=1))
        return self.cells.build_probe_lists(
            probe_queries, expand_ranges(self.first_cells[buckets].ravel(), cell_counts.ravel())
        )


class CentroidTable(NamedTuple):
    """Cells that are probed by centroid distance, as in an IVF index."""

    cells: RegroupedShard

    def estimate_entries_per_query(self, bucket_budget: float) -> int:
        """Return the size of one query's temporary arrays in `select_probes`."""
        return self.cells.cell_count // 2 + 1

    def select_probes(self, queries: Array, bucket_budgets: Array) -> ProbeLists:
        """Select for each query the cells with the nearest centroids: one more than its budget."""
        centres, centre_offsets = self.cells.centroids
        products = compute_products(centres, queries)
        scores = np.subtract(centre_offsets, products.T, order="C")
        scores.sort()
        last_ranks = np.minimum(bucket_budgets, len(centre_offsets) - 1).astype(np.int64)
        return select_probes_by_products(products, centre_offsets, scores[np.arange(len(queries)), last_ranks])


type Table = HashTable | CentroidTable
