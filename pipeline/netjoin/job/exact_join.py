"""The exact join of one query block, within one task."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.context import JobContext
from netjoin.job.shard_io import DataShards
from netjoin_workers.methods.base import ForwardedQueries
from netjoin_workers.methods.local_join import LocalJoin, SymmetricPairs, WorkCounters
from netjoin_workers.shards.query_block import CandidateShard, QueryBlock
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.collectors import Collector
from netjoin_workers.topk.topk import TopK


def _get_first_rows(points: Points) -> Array:
    return np.asarray(points.row_ids[points.starts[:-1]], float)


def certify_queries(
    job: JobContext,
    queries: QueryBlock,
    shard_ids: Array | None,
    collector: Collector,
    counters: WorkCounters,
    radius_scale: float = 1.0,
) -> None:
    """Make `collector` exact over the data shards `shard_ids` (None: all). Only shards within the radius are loaded."""
    eps, traits = job.options.eps, job.method.traits
    # A method with no bounding search gets its upper bounds from each query's primary shard.
    primary_first = job.is_knn and not traits.needs_bounds and len(job.cache.shard_bounds) > 1

    def create_join(shard_id: int) -> LocalJoin:
        shards, symmetric_pairs = DataShards(job), None
        if job.options.dedup and traits.supports_symmetric_pairs:  # a row needs no link to a later one
            query_ranks = _get_first_rows(queries.points)
            point_ranks = _get_first_rows(shards.load_shard(shard_id).points)
            symmetric_pairs = SymmetricPairs(collector.bounds, query_ranks, point_ranks, None)
        return LocalJoin(queries, shard_id, shards, collector, counters, eps, symmetric_pairs, radius_scale)

    if primary_first:
        for shard_id, query_indices in queries.group_by_primary_shard():
            if shard_ids is None or shard_id in shard_ids:
                job.method.search_exact(create_join(shard_id), query_indices)
    search_radii = radius_scale * queries.compute_search_radius(collector.bounds, eps)
    for shard_id, query_indices, lower_bounds in queries.find_candidate_shards(search_radii, shard_ids):
        pending = queries.primary_shards[query_indices] != shard_id if primary_first else slice(None)
        create_join(shard_id).search_candidate_shard(
            job.method, CandidateShard(shard_id, query_indices[pending], lower_bounds[pending])
        )


def _find_forwarded_queries(
    job: JobContext, queries: QueryBlock, labels: Array, bounds: Array, shard_ids: Array
) -> Iterator[ForwardedQueries]:
    """Yield batches of the queries within `bounds` of any of `shard_ids`, by shard group. Query i is labels[i]."""
    shard_groups = job.cache.shard_bounds.shard_groups
    grouped_ids = shard_ids[np.argsort(shard_groups[shard_ids], kind="stable")]
    candidate_shards = queries.find_candidate_shards(queries.compute_search_radius(bounds), grouped_ids)
    batch: list[ForwardedQueries] = []
    row_count = 0
    for shard_group, shards in groupby(candidate_shards, lambda shard: shard_groups[shard.shard_id]):
        mask = np.zeros(len(queries), bool)
        for shard in shards:
            mask[shard.query_indices] = True
        query_indices = labels[mask]
        batch.append(ForwardedQueries.without_cells(query_indices, np.full(len(query_indices), shard_group)))
        row_count += len(query_indices)
        if row_count >= job.layout.shard_rows:
            yield ForwardedQueries.concatenate(batch)
            batch, row_count = [], 0
    if batch:
        yield ForwardedQueries.concatenate(batch)


def search_exact(
    job: JobContext, queries: QueryBlock, exact_mask: Array, shards: DataShards, top_k: TopK, counters: WorkCounters
) -> Iterator[ForwardedQueries]:
    """Search the local shards exactly for the queries in `exact_mask`, updating `top_k`.

    Return a lazy iterator over the batches of those queries that other shard groups must search too.
    """
    if not len(query_indices := np.flatnonzero(exact_mask)):
        return iter(())
    exact_queries, exact_top_k = queries, top_k
    if not exact_mask.all():
        exact_queries, exact_top_k = queries.take(query_indices), TopK(top_k.bounds[query_indices], job.search_k)
    certify_queries(job, exact_queries, np.flatnonzero(shards.local_mask), exact_top_k, counters)
    if exact_top_k is not top_k:
        top_k.merge(query_indices, exact_top_k.right_rows, exact_top_k.distances)
    if not len(remote_shard_ids := np.flatnonzero(~shards.local_mask)):
        return iter(())
    return _find_forwarded_queries(job, exact_queries, query_indices, exact_top_k.bounds, remote_shard_ids)
