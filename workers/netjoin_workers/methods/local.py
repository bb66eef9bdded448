"""The base class of methods that build an index per data shard, and select shards by their lower bounds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, final, override

import numpy as np

from netjoin_workers.core.batching import PAIRS_PER_BATCH, split_range
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import ForwardedQueries, Method, MethodTraits, SearchParameters
from netjoin_workers.methods.local_join import LocalJoin, ShardSource, WorkCounters
from netjoin_workers.methods.scan import Scan
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.topk.topk import TopK

STRATEGIES = "defeatist", "descending", "priority"  # the orders in which a tree can be traversed

_BYTES_PER_FORWARDED_QUERY = 100  # including its temporary copies
_EXACT_PROBE_FACTOR = 24  # from this probe_factor on, a tree search prunes only what an exact search would
_MIN_SQUARED_RADIUS_SCALE = 1e-4  # positive, because traversals divide by the scale
_SHARD_RADIUS_SCALE = 0.25  # the fraction of the k-th distance within which probe_factor=1 probes other shards
_RANGE_PROBE_FACTOR = 10  # the probe_factor of an approximate range search, per unit of radius_scale


def compute_squared_radius_scale(probe_factor: float) -> float:
    """Return the fraction of a query's squared k-th distance within which it visits tree nodes."""
    return min(max(probe_factor / _EXACT_PROBE_FACTOR, _MIN_SQUARED_RADIUS_SCALE), 1)


def compute_shard_radius_scales(probe_factors: Array) -> Array:
    """Return the fraction of each query's k-th distance within which it probes non-primary shards."""
    return np.asarray(np.minimum(_SHARD_RADIUS_SCALE * np.sqrt(probe_factors), 1))


def group_by_probe_factor(query_indices: Array, probe_factors: Array) -> Iterator[tuple[Array, float]]:
    """Yield (query indices, probe_factor) for each distinct value in `probe_factors`."""
    for probe_factor in np.unique(probe_factors).tolist():
        yield query_indices[probe_factors == probe_factor], probe_factor


def push_window_candidates(
    join: LocalJoin, query_indices: Array, point_order: Array, positions: Array, window_size: int
) -> None:
    """Give query_indices[i] an initial bound from the `window_size` points around point_order[positions[i]]."""
    window_size = min(window_size, len(point_order))
    window_starts = np.clip(positions - window_size // 2, 0, len(point_order) - window_size)
    for batch in split_range(len(query_indices), PAIRS_PER_BATCH // window_size):
        point_indices = point_order.take(window_starts[batch, None] + np.arange(window_size))
        join.push_candidates(query_indices[batch].repeat(window_size), point_indices.ravel())
    join.counters.scored_pairs += window_size * len(query_indices)


@dataclass(frozen=True)
class LocalMethod(Method):
    """A method that searches one data shard at a time.

    A subclass implements `search_shard_exact`, `search_shard`, or both, and declares with the class variables below
    what it cannot search. This class passes those searches to `fallback`, and records in the work counters which
    method ran.
    """

    # False: shards that hold several small `by` groups go to the fallback. Their rows are sorted by group, which
    # prunes better than a spatial index.
    supports_small_groups: ClassVar[bool] = True
    # False: exact searches go to the fallback.
    has_exact_search: ClassVar[bool] = True
    # True: a range search with radius_scale < 1 goes to `search_shard`. False: it is treated as an exact search.
    has_approximate_range_search: ClassVar[bool] = False

    @property
    @override
    def traits(self) -> MethodTraits:
        return MethodTraits(
            needs_bounds=False, needs_cells=False, needs_axes=False, supports_symmetric_pairs=False, is_tunable=False
        )

    @property
    def fallback(self) -> Method:
        """The exact method that runs the searches that this one does not support."""
        return Scan()

    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        """Push every eligible pair within the queries' search radii. Required unless `has_exact_search` is False."""
        raise NotImplementedError(f"{type(self).__name__} must implement search_shard_exact.")

    def search_shard(self, join: LocalJoin, query_indices: Array, probe_factors: Array) -> None:
        """Push each query's likely neighbours, with work roughly proportional to its probe factor."""
        self.search_exact(join, query_indices)

    def search_range_approximate(self, join: LocalJoin, query_indices: Array) -> None:
        """Run a range search under a recall target, with a probe factor derived from `join.radius_scale`."""
        probe_factors = np.full(len(query_indices), _RANGE_PROBE_FACTOR * join.radius_scale)
        self._dispatch_search(join, query_indices, probe_factors)

    @override
    def search_exact(self, join: LocalJoin, query_indices: Array) -> None:
        if self.has_approximate_range_search and join.radius_scale < 1:
            self.search_range_approximate(join, query_indices)
        else:
            self._dispatch_search(join, query_indices, probe_factors=None)

    @final
    def _dispatch_search(self, join: LocalJoin, query_indices: Array, probe_factors: Array | None) -> None:
        """Search one shard with this method or its fallback. The search is exact if `probe_factors` is None."""
        if not len(query_indices):
            return
        is_supported = probe_factors is not None or self.has_exact_search
        if not is_supported or (not self.supports_small_groups and join.mixes_groups):
            self.fallback.search_exact(join, query_indices)
            return
        join.counters.method_names.add(self.name)
        if probe_factors is None:
            self.search_shard_exact(join, query_indices)
        else:
            self.search_shard(join, query_indices, probe_factors)

    @override
    def search_approximate(
        self,
        queries: QueryBlock,
        shards: ShardSource,
        search_parameters: SearchParameters,
        top_k: TopK,
        counters: WorkCounters,
    ) -> ForwardedQueries:
        """Search each query's primary shard, then the other shards near enough for its probe factor."""
        probe_factors = np.broadcast_to(search_parameters.probe_factor, len(queries)).astype(np.float64)
        shard_groups = queries.shard_bounds.shard_groups
        is_forwarded = np.zeros((int(shard_groups.max()) + 1, len(queries)), bool)
        queries.check_workspace(is_forwarded.nbytes)

        for shard_id, query_indices in queries.group_by_primary_shard():
            join = LocalJoin(queries, shard_id, shards, top_k, counters)
            self._dispatch_search(join, query_indices, probe_factors[query_indices])

        if probe_factors.any():
            radius_scales = compute_shard_radius_scales(probe_factors)
            local_mask = shards.local_mask
            probe_radii = radius_scales * queries.compute_search_radius(top_k.bounds)
            for shard_id, query_indices, lower_bounds in queries.find_candidate_shards(probe_radii):
                join = LocalJoin(queries, shard_id, shards, top_k, counters)
                # The bounds have tightened since probe_radii was computed.
                is_in_range = lower_bounds <= radius_scales[query_indices] * join.compute_search_radius(query_indices)
                query_indices = query_indices[is_in_range & (queries.primary_shards[query_indices] != shard_id)]
                if local_mask[shard_id]:
                    self._dispatch_search(join, query_indices, probe_factors[query_indices])
                else:
                    is_forwarded[shard_groups[shard_id], query_indices] = True

        forwarded_count = int(np.count_nonzero(is_forwarded))
        queries.check_workspace(is_forwarded.nbytes + _BYTES_PER_FORWARDED_QUERY * forwarded_count)
        target_groups, forwarded_indices = np.nonzero(is_forwarded)
        return ForwardedQueries.without_cells(forwarded_indices, target_groups, probe_factors[forwarded_indices])

    @override
    def search_forwarded(
        self,
        queries: QueryBlock,
        shards: ShardSource,
        search_parameters: SearchParameters,
        top_k: TopK,
        counters: WorkCounters,
        forwarded: ForwardedQueries,
    ) -> None:
        probe_factors = forwarded.search_state
        probe_radii = compute_shard_radius_scales(probe_factors) * queries.compute_search_radius(top_k.bounds)
        for shard_id, query_indices, _ in queries.find_candidate_shards(probe_radii, np.flatnonzero(shards.local_mask)):
            join = LocalJoin(queries, shard_id, shards, top_k, counters)
            self._dispatch_search(join, query_indices, probe_factors[query_indices])
