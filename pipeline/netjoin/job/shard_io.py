"""Saving and loading shards. The store holds original values and cell IDs, and nothing specific to a processor."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import raise_if_cancelled
from netjoin.index_format.shards import PrebuiltShards
from netjoin.job.context import JobContext
from netjoin.job.store_keys import ShardKey
from netjoin.storage import Columns
from netjoin.storage.chunks import columns_to_points
from netjoin_workers.shards.cache import CellCentroids, count_bytes
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.base import Side
from netjoin_workers.spaces.points import Points

_MIN_GROUP_ROWS_PER_PINNED_CELL = 8  # so that pinned centroids take a small fraction of the cache


def assign_leaves(job: JobContext, points: Points, side: Side) -> Array:
    """Return each point's leaf of the partition tree."""
    groups = job.predicates.hash_groups(points.keys)
    return job.cache.geometry.tree.assign_leaves(job.embedding, points.vectors, groups, side)


def save_shard(job: JobContext, shard_key: ShardKey, shard: Shard) -> None:
    """Store `shard`, and cache it if later tasks can use it as it is."""
    files = job.shard_files
    files.write_shard(shard_key.side, shard_key.shard_id, shard)
    if shard.is_clustered:
        if shard_key.side == "right" and job.is_knn:
            files.write_centroids(shard_key.shard_id, shard.centroids)
        if not job.layout.codes_only:
            job.store.get_or_load(files.get_shard_name(*shard_key), lambda: shard, Shard.count_bytes)


def _get_prebuilt_shards(job: JobContext, shard_key: ShardKey) -> PrebuiltShards | None:
    """Return the index's shards if `shard_key` is one of them."""
    return job.prebuilt_shards if shard_key.side == "right" and shard_key.shard_id < job.prebuilt_shard_count else None


def load_shard(job: JobContext, shard_key: ShardKey) -> Shard:
    side, shard_id = shard_key
    files = job.shard_files
    if prebuilt := _get_prebuilt_shards(job, shard_key):
        files, shard_id = prebuilt.files, int(prebuilt.shard_ids[shard_id])
    name = files.get_shard_name(side, shard_id)

    def read_shard() -> Shard:
        # Arrow and NumPy each keep the memory that they free, so only one of them should hold the cache.
        copy_values = not job.plan.is_in_memory
        points, cells, leaf, is_clustered = (
            prebuilt.read_live_rows(job.store, shard_id, job.dtype, copy_values)
            if prebuilt
            else files.read_shard(side, shard_id, job.dtype, copy_values)
        )
        return Shard(job.cache.geometry.transform, side, points, cells, leaf, is_clustered, job.layout.codes_only)

    raise_if_cancelled()
    # A shard without cells is used once or twice, and new memory for caching it costs more than reading it again.
    if not (job.layout.has_right_cells if side == "right" else job.layout.has_left_cells):
        return read_shard()
    if prebuilt and prebuilt.is_resident:
        return prebuilt.store.get_or_load(f"{name}-{job.dtype}", read_shard, Shard.count_bytes)
    return job.store.get_or_load(name, read_shard, Shard.count_bytes)


def are_centroids_pinned(job: JobContext) -> bool:
    """Return whether all the centroids are so small that shards passing through the cache should not evict them."""
    layout = job.layout
    return _MIN_GROUP_ROWS_PER_PINNED_CELL * job.plan.right_rows < layout.shard_group_rows * layout.right_cell_rows


@dataclass(frozen=True)
class DataShards:
    """The data shards, as the `ShardSource` that a method reads."""

    job: JobContext
    local_shard_ids: Array | None = None  # those that this task searches, all of one shard group. None: all shards

    @classmethod
    def for_shard_group(cls, job: JobContext, shard_group: int | None) -> Self:
        if shard_group is None:
            return cls(job)
        return cls(job, np.flatnonzero(job.cache.shard_bounds.shard_groups == shard_group))

    def load_shard(self, shard_id: int) -> Shard:
        return load_shard(self.job, ShardKey("right", shard_id))

    def load_centroids(self, shard_id: int) -> CellCentroids:
        job, files = self.job, self.job.shard_files
        if not job.layout.has_right_cells or shard_id < job.prebuilt_shard_count:
            return self.load_shard(shard_id).centroids
        get_size = None if are_centroids_pinned(job) else count_bytes
        centroids: CellCentroids = job.store.get_or_load(
            files.get_centroids_name(shard_id), lambda: files.read_centroids(shard_id), get_size
        )
        return centroids

    @property
    def fits_in_cache(self) -> bool:
        if self.local_shard_ids is None:
            return not self.job.cache.shard_bounds.shard_groups.any()
        return len(self.local_shard_ids) > 0

    @property
    def local_mask(self) -> Array:
        mask = np.zeros(len(self.job.cache.shard_bounds), bool)
        mask[slice(None) if self.local_shard_ids is None else self.local_shard_ids] = True
        return mask


def save_query_block(job: JobContext, shard_key: ShardKey, columns: Columns) -> None:
    """Store queries from several leaves in place of a shard. See `create_query_block` for `columns`."""
    job.store.write(job.shard_files.get_shard_name(*shard_key), columns)


def load_queries(job: JobContext, shard_key: ShardKey) -> QueryBlock:
    if shard_key.side == "left" and job.layout.leaves_per_block > 1:
        return create_query_block(job, job.store.read(job.shard_files.get_shard_name(*shard_key)))
    queries = QueryBlock.from_shard(job.cache.geometry.transform, job.cache.shard_bounds, load_shard(job, shard_key))
    return replace(queries, workspace_bytes=job.workspace_bytes)


def create_query_block(job: JobContext, columns: Columns) -> QueryBlock:
    """Return a block of rows from any leaves. `columns` must be sorted by their column "leaf"."""
    points = columns_to_points(columns, job.dtype)
    queries = QueryBlock.from_points(job.cache.geometry.transform, job.cache.shard_bounds, points, columns["leaf"])
    return replace(queries, workspace_bytes=job.workspace_bytes)
