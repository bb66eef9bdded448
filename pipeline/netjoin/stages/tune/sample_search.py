"""Searching a sample at several probe factors at once, with the search stage's kernels and query forwarding.

Each row is repeated for each probe factor, so that query i is row i // len(probe_factors).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor
from netjoin.job.forwarding import collect_forwarded_queries, create_forward_shuffle
from netjoin.job.query_blocks import search_forwarded_in_blocks, search_in_blocks
from netjoin.job.query_sample import QuerySample
from netjoin.job.shard_io import DataShards
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.store import RowSelection
from netjoin_workers.core.batching import split_array
from netjoin_workers.methods.base import ForwardedQueries, SearchParameters
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.topk.collectors import Candidates
from netjoin_workers.topk.topk import TopK

# The tasks for the rows, or for a shard group. It is fixed, since the blocking of queries can change what they find.
_TASK_COUNT = 2
_CANDIDATE_BYTES = 48  # a row number and a distance, and two encoded copies in the journal


@dataclass(frozen=True)
class SampleSearch:
    """One search of `sample` at each of `probe_factors`."""

    sample: QuerySample
    probe_factors: list[float]
    refine_factor: float

    def run(self, executor: Executor) -> tuple[list[TopK], WorkCounters]:
        """Return the neighbours found at each probe factor. With several shard groups, every probe is forwarded."""
        job, row_count, step_count = self.sample.job, len(self.sample), len(self.probe_factors)
        top_k = TopK(np.full(row_count * step_count, job.options.max_distance), job.search_k)
        counters = WorkCounters()
        forwarded: list[MapOutput] = []
        search_outputs = self._map_in_waves(executor, self._search_rows, self._create_search_tasks())
        for candidates, map_outputs, task_counters in search_outputs:
            top_k.merge(*candidates)
            forwarded += map_outputs
            counters.add(task_counters)
        if forwarded:
            shuffle, shard_groups = self._create_shuffle(), job.cache.shard_bounds.shard_groups
            tasks = [
                (partition.row_count, (shard_ids, partition))
                for shard_group, partition in collect_forwarded_queries(executor, shuffle, forwarded)
                for shard_ids in filter(len, np.array_split(np.flatnonzero(shard_groups == shard_group), _TASK_COUNT))
            ]
            for candidates, task_counters in self._map_in_waves(executor, self._search_forwarded, tasks):
                top_k.merge(*candidates)
                counters.add(task_counters)
            shuffle.clear()
        step_top_ks = [TopK(top_k.bounds[step::step_count], job.search_k) for step in range(step_count)]
        for step, step_top_k in enumerate(step_top_ks):
            queries = slice(step, None, step_count)
            step_top_k.merge(np.arange(row_count), top_k.right_rows[queries], top_k.distances[queries])
        return step_top_ks, counters

    def _create_shuffle(self) -> Shuffle:
        """Return the shuffle of forwarded queries. One may list thousands of cells, too many for the driver."""
        name = f"{self.sample.name}-{self.probe_factors[0]:.6g}-{self.refine_factor:g}"
        return create_forward_shuffle(self.sample.job, name)

    def _map_in_waves[Task, Output](
        self, executor: Executor, function: Callable[[Task], Output], tasks: list[tuple[int, Task]]
    ) -> Iterator[Output]:
        """Run (query count, task) pairs, so that the driver holds one workspace of candidates for each thread."""
        job = self.sample.job
        max_query_count = executor.thread_count * job.workspace_bytes / (_CANDIDATE_BYTES * job.search_k)
        for wave in batch_by_weight(tasks, lambda task: task[0], max_query_count):
            yield from executor.map("tune", function, [task for _, task in wave])

    def _create_search_tasks(self) -> list[tuple[int, tuple[int, Array]]]:
        """Split the rows by the shard group of their leaf, into parts whose queries fit in one task."""
        job = self.sample.job
        shard_bounds, transform = job.cache.shard_bounds, job.cache.geometry.transform
        leaves, leaf_indices = np.unique(self.sample.load_queries().leaves, return_inverse=True)
        shard_groups = np.array([shard_bounds.find_shard_group(transform, leaf) for leaf in leaves])[leaf_indices]
        max_rows = max(job.resources.max_shard_rows, job.layout.shard_rows) // len(self.probe_factors)
        part_count = 1 if shard_groups.any() else _TASK_COUNT
        return [
            (len(row_indices) * len(self.probe_factors), (shard_group, row_indices))
            for shard_group in np.unique(shard_groups).tolist()
            for part in np.array_split(np.flatnonzero(shard_groups == shard_group), part_count)
            for row_indices in split_array(part, max_rows)
        ]

    def _load_queries(self, query_indices: Array) -> tuple[QueryBlock, SearchParameters]:
        row_indices, steps = np.divmod(query_indices, len(self.probe_factors))
        probe_factors = np.array(self.probe_factors)[steps] * self.sample.probe_multipliers[row_indices]
        return self.sample.load_queries().take(row_indices), SearchParameters(probe_factors, self.refine_factor)

    def _search_rows(self, task: tuple[int, Array]) -> tuple[Candidates, list[MapOutput], WorkCounters]:
        shard_group, row_indices = task
        job, step_count = self.sample.job, len(self.probe_factors)
        query_indices = (row_indices[:, None] * step_count + np.arange(step_count)).ravel()
        queries, parameters = self._load_queries(query_indices)
        queries = replace(queries, shard_group=shard_group)
        top_k, counters = TopK(np.full(len(query_indices), job.options.max_distance), job.search_k), WorkCounters()
        # With several shard groups no shard is local, so that each shard is loaded once, by the forwarded tasks.
        shards = DataShards(job, np.empty(0, np.int64) if job.cache.shard_bounds.shard_groups.any() else None)
        map_outputs: list[MapOutput] = []
        for forwarded in search_in_blocks(job, queries, shards, parameters, top_k, counters):
            if len(forwarded.query_indices):
                columns = {
                    "query_index": query_indices[forwarded.query_indices],
                    "bound": top_k.bounds[forwarded.query_indices],
                    "search_state": forwarded.search_state,
                    "cells": forwarded.cells,
                }
                sender = f"{row_indices[0]}-{len(map_outputs)}"
                map_outputs.append(self._create_shuffle().send_rows(sender, forwarded.shard_groups, columns))
        return top_k.to_candidates(query_indices), map_outputs, counters.without_shard_ids()

    def _search_forwarded(self, task: tuple[Array, ShufflePartition]) -> tuple[Candidates, WorkCounters]:
        shard_ids, partition = task
        job, columns = self.sample.job, partition.gather_columns()
        columns = RowSelection(columns, np.argsort(columns["query_index"])).gather_columns()
        query_indices = columns["query_index"]
        shard_groups = job.cache.shard_bounds.shard_groups[shard_ids[:1]].repeat(len(query_indices))
        forwarded = ForwardedQueries(query_indices, shard_groups, columns["search_state"], columns["cells"])
        queries, parameters = self._load_queries(query_indices)
        top_k, counters = TopK(columns["bound"], job.search_k), WorkCounters()
        search_forwarded_in_blocks(job, queries, DataShards(job, shard_ids), parameters, top_k, counters, forwarded)
        return top_k.to_candidates(query_indices), counters.without_shard_ids()
