"""Refine: run one NN-descent iteration on the k-NN graph of an approximate self-join, which can then probe less."""

import numpy as np

from netjoin.execution import Executor
from netjoin.job.candidate_writer import CandidateWriter, PassOutput, merge_pass_outputs
from netjoin.job.context import JobContext
from netjoin.job.records import ShardInfo
from netjoin.job.shard_io import DataShards, load_queries
from netjoin.job.store_keys import ShardKey
from netjoin.storage import Shuffle, ShufflePartition
from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.methods.local_join import LocalJoin, WorkCounters
from netjoin_workers.refine import nn_descent
from netjoin_workers.topk.topk import TopK

_PROPOSAL_BYTES = 48  # a pair, with its sorted copies, indices and distance


def _get_max_proposals(job: JobContext) -> int:
    """Return the most proposals that a task holds at once. Where distances tie, a point gets hundreds."""
    return job.workspace_bytes // _PROPOSAL_BYTES


def _create_proposal_shuffle(job: JobContext) -> Shuffle:
    name = job.keys.get_attempt_key("proposals")
    return Shuffle(job.store, name, len(job.cache.shard_bounds), job.layout.max_pairs, job.plan.dimensions)


def _propose_pairs(task: tuple[JobContext, int]) -> PassOutput:
    """Run the local joins of one shard's points, and send each promising pair to the shard of its query."""
    job, shard_id = task
    shard_ids = range(len(job.cache.shard_bounds))
    shards = list(map(DataShards(job).load_shard, shard_ids))

    def build_graph() -> nn_descent.KnnGraph:
        tables = [job.store.read(key, ["rows", "limits"]) for key in map(job.keys.get_knn_graph_key, shard_ids)]
        neighbours, limits = [table["rows"] for table in tables], [table["limits"] for table in tables]
        return nn_descent.build_graph(shards, neighbours, limits, job.left_row_count)

    graph = job.store.get_or_load(
        f"{job.keys.knn_graph_prefix}all", build_graph, lambda arrays: sum(array.nbytes for array in arrays)
    )
    shuffle, output = _create_proposal_shuffle(job), PassOutput([], WorkCounters())
    for pairs, scored_pairs in nn_descent.propose_pairs(graph, shards, shard_id, _get_max_proposals(job)):
        query_shard_ids = graph.shard_ids[nn_descent.unpack_pairs(pairs)[0]]
        sender = f"{shard_id}-{len(output.map_outputs)}"
        output.map_outputs.append(shuffle.send_rows(sender, query_shard_ids, {"pair": pairs}))
        output.counters.scored_pairs += scored_pairs
    return output


def _merge_proposals(task: tuple[JobContext, int, ShufflePartition, list[int]]) -> PassOutput:
    """Compute the exact distances of the pairs proposed for one shard, and merge them into its neighbours."""
    job, shard_id, proposals, point_counts = task
    queries = load_queries(job, ShardKey("right", shard_id))
    initial = job.store.read(job.keys.get_knn_graph_key(shard_id))
    top_k, counters = TopK(initial["bounds"], job.search_k), WorkCounters()
    top_k.merge(np.arange(len(queries)), initial["rows"], initial["distances"])
    first_nodes = compute_offsets(np.array(point_counts))
    for part in proposals.split(_get_max_proposals(job)):
        query_nodes, point_nodes = nn_descent.unpack_pairs(nn_descent.deduplicate_pairs(part.gather_columns()["pair"]))
        point_shard_ids = np.searchsorted(first_nodes, point_nodes, side="right") - 1
        point_shard_ids = point_shard_ids.astype(np.min_scalar_type(len(point_counts)))  # for a radix sort
        order, counts = np.argsort(point_shard_ids, kind="stable"), np.bincount(point_shard_ids)
        for point_shard_id, pair_indices in enumerate(np.split(order, np.cumsum(counts))):
            if len(pair_indices):
                LocalJoin(queries, point_shard_id, DataShards(job), top_k, counters).push_candidates(
                    query_nodes[pair_indices] - int(first_nodes[shard_id]),
                    point_nodes[pair_indices] - int(first_nodes[point_shard_id]),
                )
    writer = CandidateWriter(job, f"refine-{shard_id}")
    top_k.flush(queries.points, writer)
    return writer.finish(counters)


def refine_graph(executor: Executor, job: JobContext, data_shards: list[ShardInfo]) -> PassOutput:
    """Improve the k-NN graph that search stored, and send its edges as candidates."""
    point_counts = [shard.point_count for shard in data_shards]
    shard_ids = sorted(range(len(point_counts)), key=lambda shard_id: -point_counts[shard_id])
    shuffle = _create_proposal_shuffle(job)
    proposed = merge_pass_outputs(executor.map("propose", _propose_pairs, [(job, shard_id) for shard_id in shard_ids]))
    partitions = shuffle.collect_partitions(executor, proposed.map_outputs)
    tasks = [(job, shard_id, partitions[shard_id], point_counts) for shard_id in shard_ids]
    output = merge_pass_outputs(executor.map("refine", _merge_proposals, tasks))
    shuffle.clear()
    job.store.remove(job.keys.knn_graph_prefix)
    output.counters.add(proposed.counters)
    return output
