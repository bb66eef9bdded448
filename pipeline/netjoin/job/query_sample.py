"""Samples of left rows that are joined exactly, as ground truth for tuning and for the recall checks."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.candidate_writer import create_collector
from netjoin.job.context import JobContext
from netjoin.job.exact_join import certify_queries
from netjoin.job.exact_thresholds import ExactThresholds, compute_residuals
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.job.results import finalize_range, finalize_top_k, limit_matches
from netjoin.job.shard_io import assign_leaves, create_query_block
from netjoin.planning.projection import TRUTH_TASKS_PER_THREAD
from netjoin.storage.chunks import Chunk, gather_by_index, points_to_columns
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.spaces.points import Points
from netjoin_workers.topk.collectors import COPY_DISTANCE, Candidates
from netjoin_workers.topk.matches import Matches
from netjoin_workers.topk.topk import TopK


class SamplePurpose(IntEnum):
    """Samples with different purposes are independent. The values seed their draws."""

    TUNING = 0
    ENLARGED_TUNING = 1
    RARE_MATCH_TUNING = 2
    VALIDATION = 9


def draw_samples(
    executor: Executor, job: JobContext, chunks: list[Chunk], sizes: list[int], purpose: SamplePurpose
) -> list[Points]:
    """Return independent samples of the given sizes, drawn with replacement in one pass over the chunks."""
    rng = create_rng(job.options.seed, RandomStream.QUERY_SAMPLE, job.attempt, int(purpose))
    points = gather_by_index(executor, job.store, chunks, rng.integers(job.plan.left_rows, size=sum(sizes)))
    return [points.take(slice(stop - size, stop)) for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]


def compute_recalls(actual: Matches, expected: Matches, row_count: int) -> Array:
    """Return each row's recall, by distance so that ties count. It is NaN for a row with no expected match."""
    starts, counts = expected.find_ranges(np.arange(row_count))
    max_distances = np.append(expected.distances, 0)[starts + counts - 1]
    hit_counts = np.bincount(actual.left_rows, actual.distances <= max_distances[actual.left_rows], row_count)
    recalls = np.where(counts > 0, np.minimum(hit_counts / np.maximum(counts, 1), 1), np.nan)
    recalls[actual.left_rows[actual.distances == COPY_DISTANCE]] = 1  # a copy needs no other link
    return recalls


class CheckedRows(NamedTuple):
    """Left rows whose matches were compared with the ground truth. A recall is NaN for a row with no true match."""

    row_ids: Array
    recalls: Array
    added_recalls: Array  # of the matches among the rows added to an index
    match_counts: Array

    def take(self, indices: Array) -> CheckedRows:
        return CheckedRows(*(column[indices] for column in self))


@dataclass(frozen=True)
class QuerySample:
    """A sample in the store, as one query block. The left rows of its matches are indices into `row_ids`."""

    job: JobContext
    name: str
    row_ids: Array
    probe_multipliers: Array  # of each row's probe factor in a sample search

    @classmethod
    def save(cls, job: JobContext, label: str, points: Points) -> Self:
        leaves = assign_leaves(job, points, "left")
        order = np.argsort(leaves, kind="stable")
        points = points.take(order)
        name = job.keys.get_attempt_key("sample", label)
        job.store.write(name, points_to_columns(points) | {"leaf": leaves[order]})
        return cls(job, name, points.row_ids, np.ones(len(points)))

    def __len__(self) -> int:
        return len(self.row_ids)

    def load_queries(self) -> QueryBlock:
        store = self.job.store
        return store.get_or_load(
            self.name, lambda: create_query_block(self.job, store.read(self.name)), QueryBlock.count_bytes
        )

    def load_residuals(self) -> Array:
        return self.job.store.get_or_load(f"{self.name}-residuals", lambda: compute_residuals(self.load_queries()))

    def join_exactly(
        self, executor: Executor, bounds: Array, radius_scale: float = 1.0
    ) -> tuple[Matches, WorkCounters]:
        """Return the true matches, given upper `bounds` on the k-th distances. `radius_scale` < 1 may lose some."""
        job = self.job
        shard_ids = np.argsort(job.cache.shard_bounds.shard_groups, kind="stable")
        batches = np.array_split(shard_ids, min(TRUTH_TASKS_PER_THREAD * executor.thread_count, len(shard_ids)))
        tasks = [(self, np.sort(batch), bounds, radius_scale) for batch in batches]
        outputs = executor.map("truth", _certify_sample, tasks)
        counters = WorkCounters().add(*(task_counters for _, task_counters in outputs))
        candidates = (part for parts, _ in outputs for part in parts)
        if not job.is_knn:
            return finalize_range(job, candidates).select_rows(self.row_ids), counters
        top_k = TopK(bounds, job.search_k)
        for part in candidates:
            top_k.merge(*part)
        return finalize_top_k(job, top_k, np.arange(len(self)), self.row_ids), counters

    def check_matches(
        self, executor: Executor, matches: Matches, first_added_row: int | None, counters: WorkCounters
    ) -> CheckedRows:
        """Compare the job's `matches` for these rows with the ground truth, and add the cost to `counters`."""
        options, row_count = self.job.options, len(self)
        actual = matches.select_rows(self.row_ids)
        bounds = actual.get_kth_distances(row_count, options.k, options.max_distance)
        expected, truth_counters = self.join_exactly(executor, bounds)
        counters.add(truth_counters)
        added_recalls = np.full(row_count, np.nan)
        if first_added_row is not None:
            actual_added = actual.take(actual.right_rows >= first_added_row)
            expected_added = expected.take(expected.right_rows >= first_added_row)
            added_recalls = compute_recalls(actual_added, expected_added, row_count)
        match_counts = np.bincount(expected.left_rows, minlength=row_count)
        return CheckedRows(self.row_ids, compute_recalls(actual, expected, row_count), added_recalls, match_counts)

    def compute_search_recalls(self, top_k: TopK, expected: Matches, thresholds: ExactThresholds) -> Array:
        """Return each row's recall after a search that found `top_k`, and the exact join that `thresholds` selects."""
        actual = finalize_top_k(self.job, top_k, np.arange(len(self)), self.row_ids)
        recalls = compute_recalls(actual, expected, len(self))
        exact_mask = thresholds.select_queries(self.load_queries(), top_k.bounds, self.load_residuals())
        recalls[exact_mask & ~np.isnan(recalls)] = 1
        return recalls


def _certify_sample(task: tuple[QuerySample, Array, Array, float]) -> tuple[list[Candidates], WorkCounters]:
    sample, shard_ids, bounds, radius_scale = task
    queries = sample.load_queries().copy_for_task()
    counters = WorkCounters()
    candidates: list[Candidates] = []
    collector = create_collector(sample.job, bounds, queries.points, limit_matches(candidates.append, sample.row_ids))
    certify_queries(sample.job, queries, shard_ids, collector, counters, radius_scale)
    if isinstance(collector, TopK):
        candidates.append(collector.to_candidates(np.arange(len(sample))))
    return candidates, counters.without_shard_ids()
