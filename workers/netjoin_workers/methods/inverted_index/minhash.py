"""The method "minhash". Two sets have the same minimum hash with a probability equal to their Jaccard similarity.

A table sorts the points by four such hashes. A query matches as long a prefix of them as its bound allows, as in an LSH
forest, so one index serves every similarity. The exact search uses the inverted index.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH, split_by_weight
from netjoin_workers.core.ragged import expand_ranges
from netjoin_workers.core.registry import declare_integer
from netjoin_workers.jit import Array, kernel
from netjoin_workers.methods.base import Method, MethodTraits
from netjoin_workers.methods.inverted_index import Postings, split_query_batches
from netjoin_workers.methods.local import group_by_probe_factor
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.sparse import hash_uint64

_HASHES_PER_TABLE = 4
_HASH_BITS = 16  # so that a signature fills a uint64
_TABLES_PER_PROBE_FACTOR = 4  # each table finds a pair at the bound with a probability of at least 1 / this


@kernel
def _compute_signatures(members: Array, starts: Array, table_index: int) -> Array:
    """Return each set's concatenated minimum hashes, uint64 (row_count,).

    `members` is int64 (item_count,), and `starts` int64 (row_count + 1,).
    """
    signatures = np.zeros(len(starts) - 1, np.uint64)
    for hash_index in range(_HASHES_PER_TABLE):
        salt = hash_uint64(np.uint64(1 + table_index * _HASHES_PER_TABLE + hash_index))
        for row in range(len(signatures)):
            min_hash = ~np.uint64(0)
            for offset in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                min_hash = min(min_hash, hash_uint64(np.uint64(members[offset]) ^ salt))
            signatures[row] = signatures[row] << np.uint64(_HASH_BITS) | min_hash & np.uint64(2**_HASH_BITS - 1)
    return signatures


class _SignatureTable(NamedTuple):
    signatures: Array  # uint64 (point_count,)
    sorted_signatures: Array
    points: Array  # int32 (point_count,), in the order of `sorted_signatures`

    @classmethod
    def build(cls, table_index: int, shard: Shard) -> _SignatureTable:
        rows = shard.points.vectors.values
        signatures = _compute_signatures(rows.items, rows.starts, table_index)
        order = np.argsort(signatures, kind="stable")
        return cls(signatures, signatures[order], order.astype(np.int32))


def _compute_ignored_bits(bounds: Array) -> Array:
    """Return masks of the signature bits that need not match, for pairs within the distances `bounds`."""
    similarities = np.clip(1 - bounds, 0.01, 0.99)
    prefix_lengths = np.clip(
        math.log(1 / _TABLES_PER_PROBE_FACTOR) // np.log(similarities), 1, _HASHES_PER_TABLE
    ).astype(np.uint64)
    return np.asarray(~np.uint64(0) >> (prefix_lengths * np.uint64(_HASH_BITS) - np.uint64(1)) >> np.uint64(1))


@dataclass(frozen=True)
class MinHash(Postings):
    """Approximate search under `jaccard`, with up to `tables` hash tables."""

    tables: int = declare_integer(32, 1, 256)  # the maximum that a search uses; each is built on first use

    name = "minhash"
    supports_small_groups = False
    has_exact_search = False
    has_approximate_range_search = True

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(needs_bounds=True, is_tunable=True)

    @override
    def supports_space(self, space: Space) -> bool:
        return space.name == "jaccard"

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return super().estimate_index_bytes(rows, dimensions) + 20 * rows * self.tables

    @property
    @override
    def fallback(self) -> Method:
        return Postings()

    @override
    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        for selected, probe_factor in group_by_probe_factor(query_indices, probe_factors):
            for batch in split_query_batches(join, selected):
                self._probe_tables(join, batch, probe_factor)

    def _probe_tables(self, join: LocalJoin, batch: Array, probe_factor: float) -> None:
        """Push the points that share a signature prefix with a query in `batch`, table by table."""
        rows = join.queries.points.vectors.values[batch]
        probed_signatures: list[tuple[Array, Array]] = []
        window = math.ceil(join.collector.k * (1 + probe_factor / 2))
        for table_index in range(min(int(probe_factor * _TABLES_PER_PROBE_FACTOR) + 1, self.tables)):
            table = join.get_or_build_index(("minhash", table_index), partial(_SignatureTable.build, table_index))
            query_signatures = _compute_signatures(rows.items, rows.starts, table_index)
            ignored = _compute_ignored_bits(join.bounds[batch])
            starts = np.searchsorted(table.sorted_signatures, query_signatures & ~ignored)
            stops = np.searchsorted(table.sorted_signatures, query_signatures | ignored, "right")
            if window:  # adjacent signatures share the longest prefix with the query's
                insertion_points = np.searchsorted(table.sorted_signatures, query_signatures)
                starts = np.maximum(starts, insertion_points - window)
                stops = np.minimum(stops, insertion_points + window)
            counts = stops - starts
            join.counters.scored_pairs += int(counts.sum())
            for part in split_by_weight(counts, PAIRS_PER_BATCH):
                batch_indices = np.arange(len(batch))[part].repeat(counts[part])
                point_indices = table.points[expand_ranges(starts[part], counts[part])]
                for previous_query_signatures, previous_point_signatures in probed_signatures:
                    is_new = (
                        previous_query_signatures[batch_indices] ^ previous_point_signatures[point_indices]
                        > ignored[batch_indices]
                    )
                    batch_indices, point_indices = batch_indices[is_new], point_indices[is_new]
                join.push_candidates(batch[batch_indices], point_indices)
            if not window:  # a range search does not deduplicate pairs, so none may be pushed twice
                probed_signatures.append((query_signatures, table.signatures))
