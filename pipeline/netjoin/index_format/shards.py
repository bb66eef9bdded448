"""Read an index's shards, which become the first data shards of a join."""

from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.index_format.catalog import Partition
from netjoin.index_format.rows import RemovedRows
from netjoin.index_format.v2 import ShardFiles, StoredShard
from netjoin.storage import ParquetStore, Store
from netjoin_workers.spaces.points import Points

_SHARDS_PER_TASK = 16  # checking one shard reads one small file, which costs less than scheduling a task


@dataclass(frozen=True)
class PrebuiltShards:
    """The stored shards of an index. Below, `cache` is the job's store, which caches the removed row IDs."""

    store: ParquetStore  # its cache outlives the job
    partition: Partition
    removed_rows: RemovedRows
    is_resident: bool  # whether loaded shards are cached in `store`, for later joins
    shard_ids: Array = field(default_factory=lambda: np.empty(0, np.int64))  # of the shards that have live rows

    @property
    def files(self) -> ShardFiles:
        """A reader that does not use the cache of `store`."""
        return ShardFiles(replace(self.store, cache_bytes=0, token="index"))

    def select_live_shards(self, executor: Executor, cache: Store, removed_row_count: int) -> PrebuiltShards:
        """Return a copy whose `shard_ids` are those of the shards that have live rows."""
        row_counts = np.array(self.partition.shard_row_counts)
        candidate_ids = np.flatnonzero(row_counts <= removed_row_count).tolist()
        tasks = [(self, cache, list(batch)) for batch in batched(candidate_ids, _SHARDS_PER_TASK, strict=False)]
        empty_ids = [shard_id for result in executor.map("open", _find_empty_shards, tasks) for shard_id in result]
        return replace(self, shard_ids=np.setdiff1d(np.arange(len(row_counts)), empty_ids))

    def read_live_rows(self, cache: Store, shard_id: int, dtype: np.dtype[Any], copy_values: bool) -> StoredShard:
        """Read a shard without its removed rows, and without the points and cells that they leave empty."""
        shard = self.files.read_shard("right", shard_id, dtype, copy_values)
        points = shard.points
        live_mask = self.removed_rows.compute_live_mask(cache, points.row_ids)
        if live_mask.all():
            return shard
        copy_counts = np.add.reduceat(live_mask, points.starts[:-1], dtype=np.int64)
        point_indices = np.flatnonzero(copy_counts)
        live_points = Points.create(
            points.vectors.take(point_indices),
            points.keys[point_indices],
            points.row_ids[live_mask],
            copy_counts[point_indices],
        )
        cells = np.unique(shard.cells[point_indices], return_inverse=True)[1].astype(np.int32)
        return shard._replace(points=live_points, cells=cells)


def _find_empty_shards(task: tuple[PrebuiltShards, Store, list[int]]) -> list[int]:
    shards, cache, shard_ids = task
    return [
        shard_id
        for shard_id in shard_ids
        if not shards.removed_rows.compute_live_mask(cache, shards.files.read_row_ids("right", shard_id)).any()
    ]
