"""The pigeonhole filter for small radii, as in PassJoin and multi-index hashing.

Split each point into r + 1 segments. A query within distance r contains one of them unchanged, and looks it up.
"""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import Ragged, compute_offsets
from netjoin_workers.jit import Array, kernel

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing: a product's high bits depend on all bits
_HALF_BITS = np.uint64(32)


@kernel
def _probe_table(
    entries: Array,
    bucket_offsets: Array,
    shift: np.uint64,
    probes: Array,
    probe_offsets: Array,
    max_candidates: int,
    last_query: Array,
    pairs: Array,
) -> tuple[int, Array]:
    """Write each distinct (query, point) that shares a hash to `pairs`, int32 (2, max_pairs).

    The first three arguments are a `SegmentTable`'s fields. `probes` is uint64 (probe_count,), `probe_offsets` int64
    (query_count + 1,), and `last_query` int32 (point_count,) scratch, filled with -1. Returns the number of pairs, and
    a bool array (query_count,) of the queries that were skipped for exceeding `max_candidates`.
    """
    pair_count = 0
    is_skipped = np.empty(len(probe_offsets) - 1, np.bool_)
    for query in range(len(is_skipped)):
        candidate_count = 0
        for offset in range(probe_offsets[query], probe_offsets[query + 1]):
            bucket = np.uint32(probes[offset] >> shift)
            candidate_count += bucket_offsets[bucket + np.uint32(1)] - bucket_offsets[bucket]
        is_skipped[query] = candidate_count > max_candidates + probe_offsets[query + 1] - probe_offsets[query]
        for offset in range(
            probe_offsets[query], probe_offsets[query] if is_skipped[query] else probe_offsets[query + 1]
        ):
            bucket = np.uint32(probes[offset] >> shift)
            for entry in range(bucket_offsets[bucket], bucket_offsets[bucket + np.uint32(1)]):
                point = np.uint32(entries[entry])
                if entries[entry] >> _HALF_BITS == probes[offset] >> _HALF_BITS and last_query[point] != query:
                    pairs[0, pair_count] = query
                    pairs[1, pair_count] = point
                    last_query[point] = query
                    pair_count += 1
    return pair_count, is_skipped


class SegmentTable(NamedTuple):
    """A hash table from segment hashes to points."""

    entries: Array  # uint64, sorted: the high 32 bits of a segment's hash, then the point index
    bucket_offsets: Array  # uint32 (bucket_count + 1,)
    shift: np.uint64  # hash >> shift is the bucket
    point_count: int

    @classmethod
    def build(cls, hashes: Ragged) -> SegmentTable:
        point_indices = np.repeat(np.arange(len(hashes), dtype=np.uint64), hashes.lengths)
        entries = np.sort(hashes.items >> _HALF_BITS << _HALF_BITS | point_indices)
        bucket_bits = len(point_indices).bit_length()
        bucket_sizes = np.bincount((entries >> np.uint64(64 - bucket_bits)).view(np.int64), minlength=1 << bucket_bits)
        return cls(entries, compute_offsets(bucket_sizes).astype(np.uint32), np.uint64(64 - bucket_bits), len(hashes))

    def find_pairs(self, probes: Ragged, max_candidates: int) -> tuple[Array, Array, Array]:
        """Return the query and point indices of the pairs that share a segment, and a mask of the skipped queries."""
        pairs = np.empty((2, len(probes) * max_candidates + len(probes.items)), np.int32)
        last_query = np.full(self.point_count, -1, np.int32)
        pair_count, is_skipped = _probe_table(
            self.entries,
            self.bucket_offsets,
            self.shift,
            probes.items,
            probes.starts,
            max_candidates,
            last_query,
            pairs,
        )
        return pairs[0, :pair_count], pairs[1, :pair_count], is_skipped
