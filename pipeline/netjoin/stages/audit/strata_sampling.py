"""Drawing left rows from strata, by the features that the search stage stored."""

from collections.abc import Sequence

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.job.records import ShardInfo
from netjoin.job.shard_io import load_queries
from netjoin.job.store_keys import ShardKey
from netjoin.job.strata.definition import Stratum
from netjoin.job.strata.features import load_features
from netjoin.storage import Columns
from netjoin.storage.chunks import columns_to_points, points_to_columns
from netjoin.storage.store import RowSelection
from netjoin_workers.spaces.points import Points

_FEATURE_SAMPLE_ROW_COUNT = 40_000  # so that a stratum of 1% has its size estimated to about 5%
_TASKS_PER_THREAD = 4


def _concatenate_tables(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _batch_shard_keys(executor: Executor, shards: list[ShardInfo]) -> list[list[ShardKey]]:
    batches = batch_by_weight(shards, lambda _: 1, len(shards) / (_TASKS_PER_THREAD * executor.thread_count))
    return [[shard.key for shard in batch] for batch in batches]


def _sample_shard_features(task: tuple[JobContext, list[ShardKey], Array]) -> list[tuple[Columns, Columns]]:
    job, shard_keys, row_ids = task
    rate, tables = _FEATURE_SAMPLE_ROW_COUNT / job.plan.left_rows, []
    for shard_key in shard_keys:
        features = load_features(job, shard_key)
        rng = create_rng(job.options.seed, RandomStream.FEATURE_SAMPLE, job.attempt, shard_key.shard_id)
        sampled = RowSelection(features, np.flatnonzero(rng.random(len(features["row"])) < rate))
        requested = RowSelection(features, np.flatnonzero(np.isin(features["row"], row_ids)))
        tables.append((sampled.gather_columns(), requested.gather_columns()))
    return tables


def sample_features(
    executor: Executor, job: JobContext, query_shards: list[ShardInfo], row_ids: Array
) -> tuple[Columns, Columns]:
    """Return the features of a uniform sample of left rows, and those of `row_ids` in that order."""
    tasks = [(job, shard_keys, row_ids) for shard_keys in _batch_shard_keys(executor, query_shards)]
    tables = [pair for output in executor.map("stratify", _sample_shard_features, tasks) for pair in output]
    sampled, requested = map(_concatenate_tables, zip(*tables, strict=True))
    order = np.argsort(requested["row"])
    return sampled, RowSelection(
        requested, order[np.searchsorted(requested["row"], row_ids, sorter=order)]
    ).gather_columns()


def _draw_shard_rows(task: tuple[JobContext, list[ShardKey], list[tuple[Stratum, float]], int]) -> list[Columns]:
    job, shard_keys, requests, batch_index = task
    tables = []
    for shard_key in shard_keys:
        features, draws = load_features(job, shard_key), []
        rng = create_rng(job.options.seed, RandomStream.STRATUM_SAMPLE, job.attempt, batch_index, shard_key.shard_id)
        for stratum, row_count in requests:
            # Poisson counts make the draws of all shards together independent, uniform and with replacement.
            population = np.flatnonzero(stratum.select_rows(features))
            rate = row_count / (stratum.fraction * job.plan.left_rows)
            draws.append(rng.choice(population, rng.poisson(rate * len(population))))
        if len(indices := np.concatenate(draws)):
            points, query_indices = load_queries(job, shard_key).points, features["query_index"][indices]
            drawn = Points.create(
                points.vectors.take(query_indices), points.keys[query_indices], features["row"][indices]
            )
            tables.append(points_to_columns(drawn) | {"request": np.repeat(np.arange(len(draws)), [*map(len, draws)])})
    return tables


def draw_rows(
    executor: Executor,
    job: JobContext,
    query_shards: list[ShardInfo],
    requests: list[tuple[Stratum, float]],
    batch_index: int,
) -> tuple[Points, Array] | None:
    """Draw about `row_count` rows for each (stratum, row_count) request. Return them and their requests' indices."""
    tasks = [(job, shard_keys, requests, batch_index) for shard_keys in _batch_shard_keys(executor, query_shards)]
    if not (tables := [table for output in executor.map("stratify", _draw_shard_rows, tasks) for table in output]):
        return None
    columns = _concatenate_tables(tables)
    return columns_to_points(columns), columns["request"]
