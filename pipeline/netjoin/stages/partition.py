"""Partition: shuffle both sides' rows to the leaves of the partition tree, and cluster each leaf into shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor, raise_if_cancelled
from netjoin.job.context import JobContext
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.job.records import MIN_TASK_ROWS, PartitionOutput, ShardInfo
from netjoin.job.shard_io import are_centroids_pinned, assign_leaves, save_query_block, save_shard
from netjoin.job.store_keys import ShardKey
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.cache import count_bytes, get_evictable_bytes
from netjoin.storage.chunks import Chunk, columns_to_points, points_to_columns
from netjoin.storage.store import RowSelection
from netjoin_workers.partitioners import PARTITIONERS
from netjoin_workers.shards.shard import build_shard
from netjoin_workers.shards.shard_bounds import ShardBounds, assign_shard_groups, compute_bounding_region
from netjoin_workers.spaces.base import Side

# The size of a routing task. In memory, small tasks balance the threads; on disk, large ones write fewer files.
_ROUTE_TASKS_PER_SHARD_IN_MEMORY = 3
_SHARDS_PER_ROUTE_TASK_ON_DISK = 1.5


class _ShardInput(NamedTuple):
    key: ShardKey
    leaf: int
    partition: ShufflePartition


def _create_row_shuffle(job: JobContext, side: Side) -> Shuffle:
    layout, name = job.layout, job.keys.get_attempt_key(f"rows-{side}")
    return Shuffle(job.store, name, layout.leaf_count, layout.shard_rows, job.plan.dimensions)


def _route_chunks(task: tuple[JobContext, Side, list[Chunk]]) -> list[MapOutput]:
    job, side, chunks = task
    leaves_per_block = job.layout.leaves_per_block
    tables = []
    for chunk in chunks:
        raise_if_cancelled()
        points = chunk.read_points(job.store)
        leaves = assign_leaves(job, points, side)
        if side == "left" and leaves_per_block > 1:
            tables.append((leaves // leaves_per_block, points_to_columns(points) | {"leaf": leaves}))
        else:
            tables.append((leaves, points_to_columns(points)))
    if not job.plan.is_in_memory:  # in files, fewer and larger buckets are worth a copy
        key_parts, column_parts = zip(*tables, strict=True)
        columns = {name: np.concatenate([part[name] for part in column_parts]) for name in column_parts[0]}
        tables = [(np.concatenate(key_parts), columns)]
    shuffle = _create_row_shuffle(job, side)
    return [shuffle.send_rows(chunk.first_row, *table) for chunk, table in zip(chunks, tables, strict=False)]


def _build_shard(job: JobContext, shard_input: _ShardInput) -> ShardInfo:
    raise_if_cancelled()
    key, leaf, partition = shard_input
    columns = partition.gather_columns()
    if "leaf" in columns:  # queries from several leaves are not clustered
        columns = RowSelection(columns, np.lexsort((columns["rows"], columns["leaf"]))).gather_columns()
        save_query_block(job, key, columns)
        return ShardInfo(key, int(columns["leaf"][0]), partition.row_count, partition.row_count, 1, None)
    if (np.diff(columns["rows"]) < 0).any():
        columns = RowSelection(columns, np.argsort(columns["rows"])).gather_columns()
    columns["values"] = columns["values"].astype(job.dtype, copy=False)
    is_data = key.side == "right"
    transform, partitioner = job.cache.geometry.transform, PARTITIONERS[job.plan.partition]
    cell_rows = job.layout.right_cell_rows if is_data else job.layout.left_cell_rows
    rng = create_rng(job.options.seed, RandomStream.CELLS, is_data, key.shard_id)
    shard = build_shard(
        transform, columns_to_points(columns), columns["values"], key.side, leaf, cell_rows, partitioner, rng
    )
    del columns
    save_shard(job, key, shard)
    region = compute_bounding_region(transform, shard) if is_data else None
    return ShardInfo(key, leaf, partition.row_count, len(shard.points), int(shard.cells[-1]) + 1, region)


def _build_shards(task: tuple[JobContext, list[_ShardInput]]) -> list[ShardInfo]:
    job, shard_inputs = task
    return [_build_shard(job, shard_input) for shard_input in shard_inputs]


def _shuffle_rows(executor: Executor, job: JobContext, chunks: dict[Side, list[Chunk]]) -> list[_ShardInput]:
    """Send every row to its leaf, and return the rows of each new shard."""
    shard_rows, dimensions = job.layout.shard_rows, job.plan.dimensions
    task_rows = shard_rows * _SHARDS_PER_ROUTE_TASK_ON_DISK
    if job.plan.is_in_memory:
        task_rows = shard_rows / _ROUTE_TASKS_PER_SHARD_IN_MEMORY

    def get_weight(chunk: Chunk) -> float:
        return max(chunk.row_count, chunk.item_count / dimensions)

    tasks = [
        (job, side, batch)
        for side, side_chunks in chunks.items()
        for batch in batch_by_weight((chunk for chunk in side_chunks if chunk.row_count), get_weight, task_rows)
    ]
    map_outputs: dict[Side, list[MapOutput]] = {side: [] for side in chunks}
    for (_, side, _), output in zip(tasks, executor.map("route", _route_chunks, tasks), strict=True):
        map_outputs[side] += output
    shard_inputs = []
    for side in chunks:
        partitions = _create_row_shuffle(job, side).collect_partitions(executor, map_outputs[side])
        # Splitting a leaf that came out too large is the last resort that always bounds a shard's size.
        parts = [(leaf, part) for leaf, rows in enumerate(partitions) for part in rows.split(shard_rows, dimensions)]
        first_id = job.prebuilt_shard_count if side == "right" else 0
        shard_inputs += [_ShardInput(ShardKey(side, shard_id), *part) for shard_id, part in enumerate(parts, first_id)]
    return shard_inputs


def _compute_shard_group_rows(job: JobContext, data_shards: list[ShardInfo]) -> int:
    """Return the planned size, less the fraction of the cache that the geometry, shard bounds and centroids pin."""
    if job.resources.in_memory:
        return job.layout.shard_group_rows
    geometry = job.cache.geometry
    region_bytes = count_bytes(tuple(shard.region for shard in data_shards))
    pinned_bytes = count_bytes(geometry) + 3 * region_bytes // 2  # ShardBounds widens the int32 leaves to int64 keys
    if job.is_knn and are_centroids_pinned(job):
        pinned_bytes += 4 * (geometry.transform.coarse_dimensions + 1) * sum(shard.cell_count for shard in data_shards)
    cache_bytes = max(job.resources.cache_bytes, 1)
    return max(int(job.layout.shard_group_rows * get_evictable_bytes(cache_bytes, pinned_bytes) / cache_bytes), 1)


def _save_shard_bounds(job: JobContext, data_shards: list[ShardInfo]) -> None:
    leaves = np.array([shard.leaf for shard in data_shards])
    point_counts = np.array([shard.point_count for shard in data_shards])
    group_rows = _compute_shard_group_rows(job, data_shards)
    shard_groups = assign_shard_groups(*job.cache.geometry, leaves, point_counts, group_rows)
    regions = [shard.region for shard in data_shards if shard.region is not None]
    job.shard_files.write_shard_bounds(ShardBounds.from_regions(leaves, shard_groups, regions))


def partition_rows(
    executor: Executor, job: JobContext, left: list[Chunk], right: list[Chunk], prebuilt: Sequence[ShardInfo] = ()
) -> PartitionOutput:
    """Store the chunks' rows as shards, and the bounds of the data shards, which begin with an index's `prebuilt`."""
    chunks: dict[Side, list[Chunk]] = {"right": right} if job.is_symmetric else {"right": right, "left": left}
    shard_inputs = _shuffle_rows(executor, job, chunks)
    shard_inputs.sort(key=lambda shard: -shard.partition.row_count)  # so that the tasks end together
    batches = batch_by_weight(shard_inputs, lambda shard: shard.partition.row_count, MIN_TASK_ROWS)
    outputs = executor.map("partition", _build_shards, [(job, batch) for batch in batches])
    shards = sorted((shard for output in outputs for shard in output), key=lambda shard: shard.key)
    for side in chunks:
        _create_row_shuffle(job, side).clear()
    data_shards = [*prebuilt, *(shard for shard in shards if shard.key.side == "right")]
    _save_shard_bounds(job, data_shards)
    query_shards = data_shards if job.is_symmetric else [shard for shard in shards if shard.key.side == "left"]
    return PartitionOutput(query_shards, data_shards)
