"""Run a method's search on blocks of queries that fit a task's workspace.

How many cells a query probes depends on the data, so it cannot be planned. A method counts its working arrays as it
runs and raises WorkspaceExceededError, and the block is then halved.
"""

from collections.abc import Callable, Iterator

import numpy as np

from netjoin.job.context import JobContext
from netjoin.job.shard_io import DataShards
from netjoin_workers.methods.base import ForwardedQueries, SearchParameters
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.query_block import QueryBlock, WorkspaceExceededError
from netjoin_workers.topk.topk import TopK


def _run_blocks[Output](
    queries: QueryBlock,
    parameters: SearchParameters,
    top_k: TopK,
    run_block: Callable[[slice, QueryBlock, SearchParameters, TopK], Output],
) -> Iterator[tuple[int, Output]]:
    """Yield each block's first query index and output, once its neighbours are in `top_k`."""
    initial_bounds = top_k.bounds.copy()
    start, block_size = 0, len(queries)
    while start < len(queries):
        indices = slice(start, min(start + block_size, len(queries)))
        block, block_top_k, block_parameters = queries, top_k, parameters
        if block_size < len(queries):
            block, block_top_k = queries.take(indices), TopK(initial_bounds[indices], top_k.k)
            if isinstance(parameters.probe_factor, np.ndarray):
                block_parameters = parameters._replace(probe_factor=parameters.probe_factor[indices])
        try:
            output = run_block(indices, block, block_parameters, block_top_k)
        except WorkspaceExceededError:
            block_size = (len(block) + 1) // 2
            continue
        if block_top_k is not top_k:
            top_k.merge(np.arange(indices.start, indices.stop), block_top_k.right_rows, block_top_k.distances)
        yield start, output
        start = indices.stop


def search_in_blocks(
    job: JobContext,
    queries: QueryBlock,
    shards: DataShards,
    parameters: SearchParameters,
    top_k: TopK,
    counters: WorkCounters,
) -> Iterator[ForwardedQueries]:
    """Run `Method.search_approximate` lazily, and yield each block's forwarded queries.

    One block's forwarded queries may fill the workspace, so the caller must not accumulate them.
    """

    def search_block(
        _: slice, block: QueryBlock, block_parameters: SearchParameters, block_top_k: TopK
    ) -> ForwardedQueries:
        return job.method.search_approximate(block, shards, block_parameters, block_top_k, counters)

    for start, forwarded in _run_blocks(queries, parameters, top_k, search_block):
        yield forwarded._replace(query_indices=forwarded.query_indices + start)


def search_forwarded_in_blocks(
    job: JobContext,
    queries: QueryBlock,
    shards: DataShards,
    parameters: SearchParameters,
    top_k: TopK,
    counters: WorkCounters,
    forwarded: ForwardedQueries,
) -> None:
    """Run `Method.search_forwarded`. Entry i of `forwarded` is for query i."""

    def search_block(indices: slice, block: QueryBlock, block_parameters: SearchParameters, block_top_k: TopK) -> None:
        _, shard_groups, search_state, cells = forwarded
        entries = ForwardedQueries(np.arange(len(block)), shard_groups[indices], search_state[indices], cells[indices])
        job.method.search_forwarded(block, shards, block_parameters, block_top_k, counters, entries)

    for _ in _run_blocks(queries, parameters, top_k, search_block):
        pass
