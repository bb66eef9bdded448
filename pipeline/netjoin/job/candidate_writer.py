"""Collecting candidate pairs in a task, and sending them to the reduce stage."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.context import JobContext
from netjoin.storage import MapOutput, Shuffle
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.collectors import Candidates, Collector, DuplicateLinkCollector, RangeCollector, Sink
from netjoin_workers.topk.topk import TopK

_MAX_BUFFERED_PAIRS_IN_MEMORY = 1 << 18  # in a memory store, a larger table is not worth the copy that makes it


class PassOutput(NamedTuple):
    """The tables that one or more tasks wrote to a shuffle, and the work that they did."""

    map_outputs: list[MapOutput]
    counters: WorkCounters


def merge_pass_outputs(outputs: Iterable[PassOutput]) -> PassOutput:
    merged = PassOutput([], WorkCounters())
    for output in outputs:
        merged.map_outputs.extend(output.map_outputs)
        merged.counters.add(output.counters)
    return merged


def create_collector(job: JobContext, bounds: Array, queries: Points, sink: Sink) -> Collector:
    """Return the collector for this kind of join. A top-k collector ignores `sink` until it is flushed."""
    if job.is_knn:
        return TopK(bounds, job.search_k)
    return (DuplicateLinkCollector if job.options.dedup else RangeCollector)(bounds, queries, sink)


def create_candidate_shuffle(job: JobContext) -> Shuffle:
    """Return the shuffle of candidates, which is partitioned by ranges of left rows."""
    partition_count = -(-job.left_row_count // job.layout.partition_rows)
    rows_per_hop = max(job.layout.max_pairs // (job.search_k if job.is_knn else 1), 1)
    return Shuffle(job.store, job.keys.candidates, partition_count, rows_per_hop, job.plan.dimensions)


class CandidateWriter:
    """A sink that buffers candidates, and writes them to the candidate shuffle whenever the buffer is full."""

    def __init__(self, job: JobContext, sender: str) -> None:
        self._job = job
        self._sender = sender
        self._max_pairs = job.layout.max_pairs
        if job.plan.is_in_memory:
            self._max_pairs = min(self._max_pairs, _MAX_BUFFERED_PAIRS_IN_MEMORY)
        self._pair_count = 0
        self._buffers: defaultdict[int, list[Candidates]] = defaultdict(list)  # by candidates per row
        self._map_outputs: list[MapOutput] = []

    def __call__(self, candidates: Candidates) -> None:
        if len(candidates.left_rows):
            self._buffers[candidates.right_rows.shape[1]].append(candidates)
            self._pair_count += candidates.right_rows.size
        if self._pair_count >= self._max_pairs:
            self.flush()

    def flush(self) -> list[MapOutput]:
        """Write the buffered candidates, and return every table written so far."""
        shuffle = create_candidate_shuffle(self._job)
        while self._buffers:
            _, parts = self._buffers.popitem()
            candidates = parts[0] if len(parts) == 1 else Candidates(*map(np.concatenate, zip(*parts, strict=True)))
            del parts
            partition_ids = candidates.left_rows // self._job.layout.partition_rows
            sender = f"{self._sender}-{len(self._map_outputs)}"
            self._map_outputs.append(shuffle.send_rows(sender, partition_ids, candidates._asdict()))
        self._pair_count = 0
        return self._map_outputs

    def finish(self, counters: WorkCounters) -> PassOutput:
        """Flush, and return the task's output."""
        return PassOutput(self.flush(), counters.without_shard_ids())
