"""The first pass over the query shards, which is SEARCH or BOUND. A task searches only its query shard's shard group.

SEARCH sends candidates to the reduce stage, and forwards each query to the other shard groups that it needs. BOUND
stores an upper bound for each query, and counts the pairs that the certify stage will have to score.
"""

from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor
from netjoin.job.candidate_writer import CandidateWriter
from netjoin.job.context import JobContext
from netjoin.job.exact_join import search_exact
from netjoin.job.exact_thresholds import compute_residuals
from netjoin.job.knn_graph import save_neighbours
from netjoin.job.probe_ramp import SPARSITY_PARAMETERS
from netjoin.job.query_blocks import search_in_blocks
from netjoin.job.records import MIN_TASK_ROWS, PartitionOutput, SearchOutput, compute_shard_range_edges
from netjoin.job.shard_io import DataShards, load_queries
from netjoin.job.store_keys import ShardKey
from netjoin.job.strata.definition import QuerySubset
from netjoin.job.strata.features import save_features
from netjoin.job.strategy import ApproximateKnn, ApproximateRange, ExactKnn, ExactRange, Strategy, get_radius_scale
from netjoin.stages.search.forwarded import forward_queries
from netjoin.storage import MapOutput
from netjoin_workers.methods.base import ForwardedQueries, SearchParameters
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.query_block import NO_PRIMARY_SHARD, QueryBlock
from netjoin_workers.topk.topk import TopK

# If under this fraction of the pairs of the loaded shards would be scored, moving the queries costs less.
_MIN_SCORED_FRACTION = 1 / 3


class _SearchTask(NamedTuple):
    job: JobContext
    shard_keys: list[ShardKey]
    mean_point_counts: Array  # of the data shards in each range
    strategy: Strategy
    subset: QuerySubset | None  # None: every query


class _ShardSearch:
    """The first pass over one query shard."""

    def __init__(self, task: _SearchTask, shard_key: ShardKey, queries: QueryBlock) -> None:
        self._task = task
        self._job = task.job
        self._shard_key = shard_key
        self._queries = queries
        self._shards = DataShards.for_shard_group(task.job, queries.shard_group)
        self._counters = WorkCounters()
        self._candidates: list[MapOutput] = []
        self._forwarded_queries: list[MapOutput] = []
        self._range_edges = compute_shard_range_edges(len(task.job.cache.shard_bounds))
        self._query_counts = np.zeros(len(self._range_edges) - 1)  # that certify joins with each range of shards

    def run(self) -> SearchOutput:
        match self._task.strategy:
            case ExactKnn(parameters, forwards_queries=True):
                self._search_exact_knn(parameters)
            case ExactKnn(parameters):
                self._save_bounds(self._find_knn_bounds(parameters))
            case ApproximateKnn() as strategy:
                self._search_approximate_knn(strategy)
            case ExactRange():
                self._save_bounds(self._create_initial_bounds())
            case ApproximateRange():
                bounds = self._create_initial_bounds()
                save_features(self._job, self._shard_key, self._queries, bounds, compute_residuals(self._queries))
                self._save_bounds(bounds)
        return SearchOutput(
            self._shard_key,
            self._candidates,
            self._forwarded_queries,
            self._query_counts * self._task.mean_point_counts,
            len(self._counters.shard_ids),
            self._counters.without_shard_ids(),
        )

    def _create_initial_bounds(self) -> Array:
        return np.full(len(self._queries), self._job.options.max_distance)

    def _search_locally(self, parameters: SearchParameters | None) -> TopK:
        """Return the neighbours found in this shard group, without forwarding any query."""
        top_k = TopK(self._create_initial_bounds(), self._job.search_k)
        if parameters is not None:
            for _ in search_in_blocks(self._job, self._queries, self._shards, parameters, top_k, self._counters):
                pass
        return top_k

    def _forward(self, forwarded: ForwardedQueries, top_k: TopK, exact_mask: Array) -> None:
        sender = f"{self._shard_key.name}-{len(self._forwarded_queries)}"
        self._forwarded_queries += forward_queries(
            self._job, sender, self._queries, top_k.bounds, forwarded, exact_mask
        )

    def _search_and_forward_exactly(self, top_k: TopK, exact_mask: Array) -> None:
        for forwarded in search_exact(self._job, self._queries, exact_mask, self._shards, top_k, self._counters):
            self._forward(forwarded, top_k, exact_mask)

    def _send_candidates(self, top_k: TopK, pass_name: str) -> None:
        writer = CandidateWriter(self._job, f"{pass_name}-{self._shard_key.name}")
        top_k.flush(self._queries.points, writer)
        self._candidates = writer.flush()

    def _search_exact_knn(self, parameters: SearchParameters | None) -> None:
        top_k = self._search_locally(parameters)
        self._search_and_forward_exactly(top_k, np.ones(len(self._queries), bool))
        self._send_candidates(top_k, "search")

    def _find_knn_bounds(self, parameters: SearchParameters | None) -> Array:
        job, queries, top_k = self._job, self._queries, self._search_locally(parameters)
        if job.is_symmetric and job.layout.has_right_cells:
            # Certify will freeze these bounds, so none may be infinite.
            unbounded_mask = np.isinf(top_k.bounds) & (queries.primary_shards != NO_PRIMARY_SHARD)
            search_exact(job, queries, unbounded_mask, self._shards, top_k, self._counters)
        if job.options.eps:  # without eps, certify finds every row within the bounds again
            self._send_candidates(top_k, "bound")
        return top_k.bounds

    def _search_approximate_knn(self, strategy: ApproximateKnn) -> None:
        job, queries, parameters = self._job, self._queries, strategy.parameters
        is_repair = self._task.subset is not None
        residuals = np.zeros(len(queries), np.float32) if is_repair else compute_residuals(queries)
        if strategy.probe_ramp is not None:
            sparsities = queries.compute_search_radius(self._search_locally(SPARSITY_PARAMETERS).bounds)
            multipliers = strategy.probe_ramp.compute_multipliers(sparsities)
            parameters = parameters._replace(probe_factor=parameters.probe_factor * multipliers)
        top_k = TopK(self._create_initial_bounds(), job.search_k)
        for forwarded in search_in_blocks(job, queries, self._shards, parameters, top_k, self._counters):
            if len(forwarded.query_indices):
                exact_mask = strategy.exact_thresholds.select_queries(queries, top_k.bounds, residuals)
                self._forward(forwarded.take(~exact_mask[forwarded.query_indices]), top_k, exact_mask)
        exact_mask = strategy.exact_thresholds.select_queries(queries, top_k.bounds, residuals)
        self._search_and_forward_exactly(top_k, exact_mask)
        if strategy.is_refined:
            save_neighbours(job, self._shard_key.shard_id, queries, top_k)
        else:
            self._send_candidates(top_k, "search")
        if not is_repair:
            save_features(job, self._shard_key, queries, top_k.bounds, residuals)

    def _save_bounds(self, bounds: Array) -> None:
        """Store `bounds` for the certify stage, and count the queries that each range of data shards will get."""
        job, queries = self._job, self._queries
        job.store.write(job.keys.get_upper_bounds_key(self._shard_key), {"bound": bounds})
        search_radii = get_radius_scale(self._task.strategy) * queries.compute_search_radius(bounds, job.options.eps)
        for shard_id, query_indices, _ in queries.find_candidate_shards(search_radii):
            self._query_counts[np.searchsorted(self._range_edges, shard_id, side="right") - 1] += len(query_indices)
            self._counters.shard_ids.add(shard_id)


def _search_query_shards(task: _SearchTask) -> list[SearchOutput]:
    job, outputs = task.job, []
    for shard_key in task.shard_keys:
        if task.subset is None:
            outputs.append(_ShardSearch(task, shard_key, load_queries(job, shard_key)).run())
        elif len(query_indices := task.subset.select_queries(job, shard_key)[0]):
            outputs.append(_ShardSearch(task, shard_key, load_queries(job, shard_key).take(query_indices)).run())
    return outputs


def search_shards(
    executor: Executor, job: JobContext, shards: PartitionOutput, strategy: Strategy, subset: QuerySubset | None = None
) -> list[SearchOutput]:
    """Run the first pass of `strategy` on every query, or for a repair only on those in `subset`."""
    query_shards, data_shards = shards
    shard_bounds, transform = job.cache.shard_bounds, job.cache.geometry.transform
    leaves = {shard.leaf for shard in query_shards}
    shard_groups = {leaf: shard_bounds.find_shard_group(transform, leaf) for leaf in leaves}
    # By shard group, so that cached shards are reused; then the largest first, so that the tasks end together.
    query_shards = sorted(query_shards, key=lambda shard: (shard_groups[shard.leaf], -shard.point_count))
    edges = compute_shard_range_edges(len(data_shards))
    mean_point_counts = np.add.reduceat([shard.point_count for shard in data_shards], edges[:-1]) / np.diff(edges)
    tasks = [
        _SearchTask(job, [shard.key for shard in batch], mean_point_counts, strategy, subset)
        for batch in batch_by_weight(query_shards, lambda shard: shard.point_count, MIN_TASK_ROWS)
    ]
    task_outputs = executor.map("search" if subset is None else "repair", _search_query_shards, tasks)
    return [output for outputs in task_outputs for output in outputs]


def is_forwarding_cheaper(job: JobContext, shards: PartitionOutput, search_outputs: list[SearchOutput]) -> bool:
    """Return whether, after BOUND, moving the queries to the shards costs less than loading the shards for them."""
    mean_point_count = np.mean([shard.point_count for shard in shards.data_shards])
    loaded_pairs = sum(output.shard_pair_count for output in search_outputs) * mean_point_count**2
    scored_pairs = sum(output.pair_counts.sum() for output in search_outputs)
    return bool(job.cache.shard_bounds.shard_groups.any() and scored_pairs < _MIN_SCORED_FRACTION * loaded_pairs)
