"""Certify: scan the shard pairs and rows that lower bounds cannot exclude, given each query's upper bound."""

from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor
from netjoin.job.candidate_writer import CandidateWriter, PassOutput, create_collector, merge_pass_outputs
from netjoin.job.context import JobContext
from netjoin.job.exact_join import certify_queries
from netjoin.job.records import SearchOutput, compute_shard_range_edges
from netjoin.job.shard_io import DataShards, load_queries
from netjoin.job.store_keys import ShardKey
from netjoin.job.strata.definition import QuerySubset
from netjoin.planning import cost_model
from netjoin.planning.projection import MIN_CERTIFY_TASKS
from netjoin_workers.methods.local_join import LocalJoin, SymmetricPairs, WorkCounters
from netjoin_workers.topk.collectors import Candidates

_MIN_TASK_SECONDS = 0.02  # shorter tasks would be mostly overhead
_MAX_TASK_SECONDS = 4.0  # longer ones would leave cores idle at the end, and lose more work on a failure
_RANKS_PER_SHARD = 2.0**26  # more than the points of any shard


class _Block(NamedTuple):
    """A query shard, and the data shards with IDs in [start, stop)."""

    shard_key: ShardKey
    start: int
    stop: int
    pair_count: float


class _CertifyTask(NamedTuple):
    job: JobContext
    task_index: int
    blocks: list[_Block]
    radius_scale: float


class SubsetTask(NamedTuple):
    """Join the queries of one shard that are in `subset` with the data shards `shard_ids` (None: all)."""

    job: JobContext
    shard_key: ShardKey
    subset: QuerySubset
    shard_ids: Array | None
    radius_scale: float


def _load_bounds_and_ranks(job: JobContext, shard_key: ShardKey) -> tuple[Array, Array]:
    """Return a shard's upper bounds, and the ranks that decide which point of a pair searches for the other.

    The point with the larger bound must. In a range join all bounds are equal, so any total order serves.
    """
    bounds = np.array(job.store.read(job.keys.get_upper_bounds_key(shard_key))["bound"])
    return bounds, bounds if job.is_knn else shard_key.shard_id * _RANKS_PER_SHARD - np.arange(len(bounds))


def _certify_block(task: _CertifyTask, block: _Block, writer: CandidateWriter, counters: WorkCounters) -> None:
    job, shard_key, eps = task.job, block.shard_key, task.job.options.eps
    shards, queries = DataShards(job), load_queries(job, shard_key)
    bounds, ranks = _load_bounds_and_ranks(job, shard_key)
    collector = create_collector(job, bounds, queries.points, writer)
    # Scoring a pair once for both of its rows freezes their bounds, so it pays only if those are tight already.
    is_symmetric = (
        job.is_symmetric
        and job.method.traits.supports_symmetric_pairs
        and (not job.is_knn or shards.load_shard(shard_key.shard_id).is_clustered)
    )
    stop = min(block.stop, shard_key.shard_id + 1) if is_symmetric and not job.is_knn else block.stop
    search_radii = task.radius_scale * queries.compute_search_radius(bounds, eps)
    for candidate_shard in queries.find_candidate_shards(search_radii, np.arange(block.start, stop)):
        shard_id, symmetric_pairs = candidate_shard.shard_id, None
        if is_symmetric:
            points = shards.load_shard(shard_id).points
            point_bounds, point_ranks = _load_bounds_and_ranks(job, shard_key._replace(shard_id=shard_id))
            is_same_shard = shard_id == shard_key.shard_id
            point_collector = collector if is_same_shard else create_collector(job, point_bounds, points, writer)
            symmetric_pairs = SymmetricPairs(bounds, ranks, point_ranks, point_collector)
        join = LocalJoin(queries, shard_id, shards, collector, counters, eps, symmetric_pairs, task.radius_scale)
        join.search_candidate_shard(job.method, candidate_shard)
        del join  # it holds its shard, which the cache may evict
        if is_symmetric and point_collector is not collector:
            point_collector.flush(points, writer)
    collector.flush(queries.points, writer)


def _certify_blocks(task: _CertifyTask) -> PassOutput:
    writer, counters = CandidateWriter(task.job, f"certify-{task.task_index}"), WorkCounters()
    for block in task.blocks:
        _certify_block(task, block, writer, counters)
    return writer.finish(counters)


def certify_shards(
    executor: Executor, job: JobContext, search_outputs: list[SearchOutput], radius_scale: float = 1.0
) -> PassOutput:
    """Find every pair within the stored upper bounds. With `radius_scale` < 1, outer cells are skipped."""
    edges = compute_shard_range_edges(len(job.cache.shard_bounds))
    pair_count = sum(output.pair_counts.sum() for output in search_outputs)
    pair_seconds = cost_model.estimate_pair_seconds(job.layout.code_width)
    task_pairs = max(
        min(pair_count / MIN_CERTIFY_TASKS, _MAX_TASK_SECONDS / pair_seconds),
        _MIN_TASK_SECONDS / pair_seconds,
        2 * pair_count / cost_model.MAX_TASKS,
    )
    blocks = [
        _Block(shard_key, int(edges[ranges[0]]), int(edges[ranges[-1] + 1]), float(pair_counts[ranges].sum()))
        for shard_key, pair_counts in ((output.shard_key, output.pair_counts) for output in search_outputs)
        for ranges in batch_by_weight(np.flatnonzero(pair_counts).tolist(), pair_counts.item, task_pairs)
    ]
    batches = batch_by_weight(blocks, lambda block: block.pair_count, task_pairs / 2)
    tasks = [_CertifyTask(job, task_index, batch, radius_scale) for task_index, batch in enumerate(batches)]
    return merge_pass_outputs(executor.map("certify", _certify_blocks, tasks))


def _certify_subset(task: SubsetTask) -> PassOutput:
    job, shard_key, subset, shard_ids, radius_scale = task
    writer, counters = CandidateWriter(job, f"repair-{subset.strata[0].feature}-{shard_key.name}"), WorkCounters()
    # A range self-join reports each pair for both of its rows.
    is_mirrored = job.is_symmetric and not job.options.dedup and not job.has_where_predicates

    def send_pairs(pairs: Candidates) -> None:
        writer(pairs)
        if is_mirrored:
            writer(Candidates(pairs.right_rows[:, 0], pairs.left_rows[:, None], pairs.distances))

    query_indices, bounds = subset.select_queries(job, shard_key)
    if len(query_indices):
        queries = load_queries(job, shard_key)
        if len(query_indices) < len(queries):
            queries = queries.take(query_indices)
        collector = create_collector(job, bounds, queries.points, send_pairs)
        certify_queries(job, queries, shard_ids, collector, counters, radius_scale)
        collector.flush(queries.points, writer)
    return writer.finish(counters)


def certify_subsets(executor: Executor, tasks: list[SubsetTask]) -> PassOutput:
    """Find the pairs within the bounds of some strata's queries, to repair their recall."""
    return merge_pass_outputs(executor.map("repair", _certify_subset, tasks))
