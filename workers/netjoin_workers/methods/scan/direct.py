"""For a right side of few rows: one matrix product ranks them all, and nearly always proves that ranking complete."""

from typing import override

import numpy as np

from netjoin_workers import backends
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import MethodTraits, Workload
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.scan import Scan

_QUERIES_PER_BATCH = 2048
_MAX_SORT_STEPS = 12_000  # for one query: right rows * (k + _ROW_OVERHEAD_STEPS)
_ROW_OVERHEAD_STEPS = 8


class Direct(Scan):
    name = "direct"

    @property
    @override
    def traits(self) -> MethodTraits:
        return MethodTraits(needs_bounds=False)

    @override
    def estimate_speedup(self, workload: Workload) -> float:
        is_small = workload.k and workload.right_row_count * (workload.k + _ROW_OVERHEAD_STEPS) <= _MAX_SORT_STEPS
        return 2.0 if is_small and workload.has_small_side and not workload.predicates.operators else 0.0

    @staticmethod
    @override
    def search_exact(join: LocalJoin, query_indices: Array) -> None:
        if not join.collector.k:
            return Scan.search_exact(join, query_indices)
        join.counters.method_names.add(Direct.name)
        backend = backends.select_backend()
        point_count = len(join.shard.points)
        ranked_count = min(join.collector.k + 1, point_count)
        incomplete_parts = []
        for batch in np.array_split(query_indices, -(-len(query_indices) // _QUERIES_PER_BATCH)):
            coordinates = join.queries.get_shard_coordinates(join.shard_id, batch)
            ranking = backend.rank_points(join.shard, coordinates, ranked_count)
            join.push_candidates(np.repeat(batch.astype(np.int32), ranked_count), ranking.point_indices.ravel())
            join.counters.scored_pairs += len(batch) * point_count
            incomplete_parts.append(batch[ranking.find_incomplete_queries(join.compute_search_radius(batch))])
        if point_count > ranked_count and len(incomplete := np.concatenate(incomplete_parts)):
            Scan.search_exact(join, incomplete)
