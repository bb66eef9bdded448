"""The FORWARD pass: a query is sent once to each other shard group that it needs, and its search continues there."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.candidate_writer import CandidateWriter, PassOutput, merge_pass_outputs
from netjoin.job.context import JobContext
from netjoin.job.exact_join import certify_queries
from netjoin.job.forwarding import collect_forwarded_queries, create_forward_shuffle
from netjoin.job.query_blocks import search_forwarded_in_blocks
from netjoin.job.records import SearchOutput
from netjoin.job.shard_io import DataShards, create_query_block
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.chunks import points_to_columns
from netjoin.storage.store import RowSelection
from netjoin_workers.core.batching import split_by_weight
from netjoin_workers.core.ragged import Ragged, expand_ranges
from netjoin_workers.methods.base import ForwardedQueries, SearchParameters
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.topk import TopK


class _ForwardTask(NamedTuple):
    job: JobContext
    task_index: int
    shard_group: int
    partition: ShufflePartition
    parameters: SearchParameters | None  # None: every query is searched exactly


def _expand_copies(shuffle: Shuffle, points: Points, forwarded: ForwardedQueries) -> Iterator[tuple[Array, Array]]:
    """Yield batches of indices into `forwarded`, each repeated for its query's copies, with the copies' row IDs."""
    # In order of their shard groups, so that each table has few buckets and needs no second copy.
    order = np.argsort(forwarded.shard_groups, kind="stable")
    copy_counts = points.count_copies()[forwarded.query_indices]
    lengths = forwarded.cells.lengths
    if isinstance(values := points.vectors.values, Ragged):
        lengths += values.lengths[forwarded.query_indices]
    weights = np.maximum(np.rint(lengths / shuffle.typical_row_length).astype(np.int64), 1)
    for batch in split_by_weight(copy_counts[order], shuffle.rows_per_hop):
        entries = order[batch]
        indices = np.repeat(entries, copy_counts[entries])
        row_ids = points.row_ids[expand_ranges(points.starts[forwarded.query_indices[entries]], copy_counts[entries])]
        for part in split_by_weight(weights[indices], shuffle.rows_per_hop):
            yield indices[part], row_ids[part]


def forward_queries(
    job: JobContext, sender: str, queries: QueryBlock, bounds: Array, forwarded: ForwardedQueries, exact_mask: Array
) -> list[MapOutput]:
    """Send one row for each copy of each forwarded query, in tables that fit in one task."""
    points, shuffle = queries.points, create_forward_shuffle(job)
    map_outputs: list[MapOutput] = []
    for indices, row_ids in _expand_copies(shuffle, points, forwarded):
        query_indices, shard_groups, search_state, cells = forwarded.take(indices)
        columns = points_to_columns(
            Points.create(points.vectors.take(query_indices), points.keys[query_indices], row_ids)
        )
        columns |= {
            "leaf": queries.leaves[query_indices],
            "bound": bounds[query_indices],
            "exact": exact_mask[query_indices],
            "search_state": search_state,
            "cells": cells,
        }
        map_outputs.append(shuffle.send_rows(f"{sender}-{len(map_outputs)}", shard_groups, columns))
    return map_outputs


def _search_partition(task: _ForwardTask) -> PassOutput:
    job, task_index, shard_group, partition, parameters = task
    table, shards = partition.gather_columns(), DataShards.for_shard_group(job, shard_group)
    writer, counters = CandidateWriter(job, f"forwarded-{shard_group}-{task_index}"), WorkCounters()
    for is_exact in (False, True):
        if not len(indices := np.flatnonzero(table["exact"] == is_exact)):
            continue
        columns = RowSelection(table, indices[np.argsort(table["leaf"][indices], kind="stable")]).gather_columns()
        queries, top_k = create_query_block(job, columns), TopK(columns["bound"], job.search_k)
        if is_exact or parameters is None:
            certify_queries(job, queries, np.flatnonzero(shards.local_mask), top_k, counters)
        else:
            forwarded = ForwardedQueries(
                np.arange(len(indices)), np.full(len(indices), shard_group), columns["search_state"], columns["cells"]
            )
            search_forwarded_in_blocks(job, queries, shards, parameters, top_k, counters, forwarded)
        top_k.flush(queries.points, writer)
    return writer.finish(counters)


def search_forwarded(
    executor: Executor, job: JobContext, search_outputs: list[SearchOutput], parameters: SearchParameters | None
) -> PassOutput:
    """Search each shard group for the queries that the SEARCH pass forwarded to it."""
    if not (map_outputs := [table for output in search_outputs for table in output.forwarded_queries]):
        return PassOutput([], WorkCounters())
    shuffle = create_forward_shuffle(job)
    tasks = [
        _ForwardTask(job, task_index, shard_group, partition, parameters)
        for task_index, (shard_group, partition) in enumerate(collect_forwarded_queries(executor, shuffle, map_outputs))
    ]
    outputs = executor.map("forward", _search_partition, tasks)
    shuffle.clear()
    return merge_pass_outputs(outputs)
