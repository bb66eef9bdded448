"""Merging candidates into result partitions. The merge is idempotent: a duplicate candidate changes nothing."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.candidate_writer import CandidateWriter, create_candidate_shuffle
from netjoin.job.context import JobContext
from netjoin.job.results import MAX_ROW_MATCHES, OMITTED, ReduceOutput, ResultPartition, finalize_range, finalize_top_k
from netjoin.stages.reduce.candidate_ranges import CandidateRange, split_large_ranges
from netjoin.storage import MapOutput
from netjoin_workers.core.batching import split_range
from netjoin_workers.topk.collectors import Candidates
from netjoin_workers.topk.matches import Matches
from netjoin_workers.topk.topk import TopK


class _ReduceTask(NamedTuple):
    job: JobContext
    partition_index: int
    candidates: CandidateRange
    validation_rows: Array


def _reduce_range(task: _ReduceTask) -> tuple[ResultPartition, Matches]:
    job, partition_index, candidates, validation_rows = task
    start, stop = candidates.start, candidates.stop
    if job.is_knn:
        top_k, row_ids = TopK(np.full(stop - start, np.inf), job.search_k), np.arange(start, stop)
        for left_rows, right_rows, distances in candidates.read_candidates():
            top_k.merge(left_rows - start, right_rows, distances, update_bounds=False)
        matches = finalize_top_k(job, top_k, row_ids, row_ids)
    else:
        matches = finalize_range(job, candidates.read_candidates())
    partition = ResultPartition.save(job.store, job.keys.get_result_key(partition_index), start, stop, matches)
    selected = matches.select_rows(validation_rows)
    return partition, selected._replace(left_rows=validation_rows[selected.left_rows])


def _find_oversized_rows(ranges: list[CandidateRange]) -> Array:
    """Return the left rows that span several ranges, and have too many matches to be sent to the driver."""
    counts: Counter[int] = Counter()
    for candidates in ranges:
        if candidates.shares_last_row:
            counts[candidates.start] += candidates.partition.row_count
    return np.array([row for row, count in counts.items() if count > MAX_ROW_MATCHES], np.int64)


def reduce_candidates(
    executor: Executor, job: JobContext, map_outputs: list[MapOutput], validation_rows: Array
) -> ReduceOutput:
    """Store every row's matches, and return those of the ascending `validation_rows` too.

    A validation row with too many matches gets a single placeholder instead, whose right row is OMITTED.
    """
    shuffle = create_candidate_shuffle(job)
    row_ranges = split_range(job.left_row_count, job.layout.partition_rows)
    ranges = [
        CandidateRange(partition, rows.start, rows.stop)
        for partition, rows in zip(shuffle.collect_partitions(executor, map_outputs), row_ranges, strict=True)
    ]
    if not job.is_knn:
        ranges = split_large_ranges(executor, job, ranges)
    is_omitted = np.isin(validation_rows, _find_oversized_rows(ranges))
    omitted_rows, validation_rows = validation_rows[is_omitted], validation_rows[~is_omitted]
    tasks = []
    for partition_index, candidates in enumerate(ranges):
        start, stop = np.searchsorted(validation_rows, [candidates.start, candidates.stop])
        tasks.append(_ReduceTask(job, partition_index, candidates, validation_rows[start:stop]))
    outputs = executor.map("reduce", _reduce_range, tasks)
    shuffle.clear()

    partitions = [partition for partition, _ in outputs]
    for index in np.flatnonzero([candidates.shares_last_row for candidates in ranges]):
        previous, following = partitions[index : index + 2]  # `previous` holds the shared row alone
        partitions[index + 1] = following._replace(
            rank_offset=previous.rank_offset + previous.pair_count, matched_row_count=following.matched_row_count - 1
        )
    placeholders = Matches(omitted_rows, np.full(len(omitted_rows), OMITTED), np.full(len(omitted_rows), np.nan))
    matches = Matches.concatenate([*(selected for _, selected in outputs), placeholders])
    if len(omitted_rows):
        matches = matches.take(np.argsort(matches.left_rows, kind="stable"))
    return ReduceOutput(partitions, matches)


def _resend_partition(task: tuple[JobContext, int, ResultPartition]) -> list[MapOutput]:
    job, partition_index, partition = task
    left_rows, right_rows, distances = partition.load(job.store)
    writer = CandidateWriter(job, f"previous-{partition_index}")
    writer(Candidates(left_rows, right_rows[:, None], distances[:, None]))
    return writer.flush()


def resend_results(executor: Executor, job: JobContext, partitions: list[ResultPartition]) -> list[MapOutput]:
    """Send an earlier attempt's matches as candidates of this one, so that a repair loses none."""
    tasks = [(job, index, partition) for index, partition in enumerate(partitions) if partition.pair_count]
    return [table for map_outputs in executor.map("repair", _resend_partition, tasks) for table in map_outputs]
