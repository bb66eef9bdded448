"""Planning a join whose right side is an index with prebuilt shards."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netjoin.common.uris import join_path
from netjoin.execution import Executor
from netjoin.index_format.rows import StoredSource
from netjoin.index_format.shards import PrebuiltShards
from netjoin.index_format.v2 import EMBEDDING_CHECK_ROWS
from netjoin.job.context import JobContext
from netjoin.job.geometry import Geometry, load_geometry
from netjoin.job.records import ShardInfo
from netjoin.job.shard_io import DataShards
from netjoin.job.store_keys import ShardKey
from netjoin.planning.plan import Plan
from netjoin.stages.plan.planner import SMALL_SAMPLE_ROWS, Planner, PlanningSample
from netjoin.storage import ParquetStore, Store
from netjoin.storage.chunks import Chunk
from netjoin_workers.geometry.transform import Embedding
from netjoin_workers.methods import METHODS

_MAX_CHEAPLY_LOADED_ROWS = 50_000
# The index's live rows over the rows in its shards. Outside this range the shards' sizes no longer suit the data.
_MIN_ROW_RATIO = 0.25
_MAX_ROW_RATIO = 2
_MAX_PRUNED_WIDTH = 16  # dimensions, beyond which even one query needs most shards


class IndexPlan(NamedTuple):
    plan: Plan
    geometry: Geometry
    prebuilt_shards: PrebuiltShards


def plan_with_index(planner: Planner, executor: Executor, store: Store, index: StoredSource) -> IndexPlan | str:
    """Return a plan that reuses the index's shards, or the reason why the job must partition its rows again."""
    partition, options, resources = index.catalog.partition, planner.request.options, planner.resources
    if partition is None:
        return "the index has no shards"
    if options.partition not in ("auto", partition.partitioner):
        return "`partition` differs from the index's"
    if planner.has_small_side and planner.inputs.right_rows > _MAX_CHEAPLY_LOADED_ROWS and not index.was_joined_before:
        return "for one small batch, scanning the rows costs less than loading the shards"
    if max(partition.shard_row_counts) > (options.shard_rows or resources.max_shard_rows):
        return "the index's shards exceed `shard_rows` or a task's memory"
    if not _MIN_ROW_RATIO < planner.inputs.right_rows / sum(partition.shard_row_counts) < _MAX_ROW_RATIO:
        return "too many rows were added or removed since the shards were built"
    index_store = ParquetStore(join_path(index.path, partition.directory), resources.cache_bytes, index.cache_token)
    prebuilt = PrebuiltShards(index_store, partition, index.removed_rows, is_resident=resources.in_memory)
    right_sample, max_norm, expected_coordinates = prebuilt.files.read_embedding_check()
    space = planner.fit_space(right_sample, max(max_norm, planner.inputs.max_right_norm))
    embedding = Embedding(space, partition.prescale)
    coordinates = embedding.embed_absolute(right_sample.vectors.take(slice(EMBEDDING_CHECK_ROWS)), "right")
    if not np.array_equal(coordinates, expected_coordinates):
        return "the metric embeds the rows differently than when the shards were built"
    index_method = METHODS[partition.method]()
    reasons = {"index": "the index's shards are reused"}
    planner = replace(planner, method=options.method or index_method, index_partition=partition, reasons=reasons)
    sample = PlanningSample(embedding, {"right": right_sample, "left": planner.draw_side("left", SMALL_SAMPLE_ROWS)})
    planner.choose_method_for_sample(sample)
    traits, index_traits = planner.traits, index_method.traits
    if traits.needs_axes != index_traits.needs_axes or traits.needs_cells != index_traits.needs_cells:
        return "`method` needs other axes or cells than the index has"
    geometry = load_geometry(prebuilt.files, embedding, planner.request.predicates)
    leaf_count, dimensions = geometry.transform.centres.shape
    match_fraction = planner.estimate_match_fraction(sample)
    plan = planner.create_plan(leaf_count, dimensions, geometry.transform.width, None, match_fraction)
    return IndexPlan(plan, geometry, prebuilt.select_live_shards(executor, store, index.catalog.removed_row_count))


def describe_prebuilt_shards(prebuilt: PrebuiltShards) -> list[ShardInfo]:
    """Return the index's live shards, numbered from 0."""
    shard_bounds, sizes = prebuilt.files.read_shard_bounds(), prebuilt.files.read_shard_sizes()
    return [
        ShardInfo(
            key=ShardKey("right", shard_id),
            leaf=int(shard_bounds.leaves[stored_id]),
            row_count=prebuilt.partition.shard_row_counts[stored_id],
            point_count=sizes[stored_id][0],
            cell_count=sizes[stored_id][1],
            region=shard_bounds.get_region(stored_id),
        )
        for shard_id, stored_id in enumerate(prebuilt.shard_ids.tolist())
    ]


def get_unpartitioned_chunks(index: StoredSource) -> list[Chunk]:
    """Return the chunks that were added to the index after its shards were built."""
    chunk_count = sum(len(segment.chunks) for segment in index.catalog.unpartitioned_segments)
    return index.chunks[len(index.chunks) - chunk_count :]


def _preload_shard(task: tuple[JobContext, int]) -> None:
    job, shard_id = task
    if (shard := DataShards(job).load_shard(shard_id)).is_clustered:
        _ = shard.cell_regions


def preload_shards(executor: Executor, job: JobContext) -> None:
    """Load the index's shards in parallel. In the search, every thread would wait for the same shard in turn."""
    if not (job.prebuilt_shards and job.prebuilt_shards.is_resident and job.layout.has_right_cells):
        return
    needs_most_shards = job.layout.code_width > _MAX_PRUNED_WIDTH and not job.predicates.group_key_count
    if job.method.traits.needs_cells and needs_most_shards:
        executor.map("load", _preload_shard, [(job, shard_id) for shard_id in range(job.prebuilt_shard_count)])
