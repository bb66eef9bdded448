"""Brute force: the exact distance of every eligible pair. For non-metric distances, or a side of very few rows."""

from typing import override

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH, split_range
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.local import LocalMethod
from netjoin_workers.methods.local_join import LocalJoin

_MAX_SMALL_SIDE_ROWS = 16  # building an index costs about this many distances per row
_MAX_SHARD_ROWS = 4096  # small, so that few pairs from different `by` groups are enumerated


class AllPairs(LocalMethod):
    """Computes every eligible pair's distance once."""

    name = "allpairs"

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(max_shard_rows=_MAX_SHARD_ROWS)

    @override
    def estimate_speedup(self, workload: Workload) -> float:
        return 2.0 if min(workload.left_row_count, workload.right_row_count) <= _MAX_SMALL_SIDE_ROWS else 0.0

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        point_count = len(join.shard.points)
        for batch in split_range(len(query_indices) * point_count, PAIRS_PER_BATCH):
            positions, pair_points = np.divmod(np.arange(batch.start, batch.stop), point_count)
            pair_queries = query_indices[positions].astype(np.int32)
            pair_points = pair_points.astype(np.int32)
            eligible = join.select_eligible(pair_queries, pair_points)
            distances = join.push_candidates(pair_queries[eligible], pair_points[eligible])
            join.counters.scored_pairs += len(distances)
