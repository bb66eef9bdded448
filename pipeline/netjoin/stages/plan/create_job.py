"""Planning a job from its stored chunks, and creating the context that its tasks receive."""

import logging

from numpy.lib.format import descr_to_dtype

from netjoin.execution import Executor
from netjoin.index_format.rows import find_usable_index
from netjoin.index_format.shards import PrebuiltShards
from netjoin.job.context import JobContext
from netjoin.job.geometry import Geometry, save_geometry
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.planning.plan import Plan
from netjoin.planning.resources import Resources
from netjoin.request.request import Request
from netjoin.stages.plan.index_reuse import IndexPlan, plan_with_index
from netjoin.stages.plan.planner import Planner
from netjoin.stages.plan.sizing import InputSummary
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk, estimate_carried_row_bytes, gather_by_index
from netjoin_workers.spaces.base import Side
from netjoin_workers.spaces.points import Points, find_widest_dtype


def create_planner(
    executor: Executor, store: Store, request: Request, resources: Resources, chunks: dict[Side, list[Chunk]]
) -> Planner:
    """Return a planner that samples `chunks`."""
    row_counts = {side: sum(chunk.row_count for chunk in side_chunks) for side, side_chunks in chunks.items()}

    def draw_sample(side: Side, row_count: int) -> Points:
        rng = create_rng(request.options.seed, RandomStream.PLAN_SAMPLE, side == "left")
        indices = rng.choice(row_counts[side], min(row_count, row_counts[side]), replace=False)
        return gather_by_index(executor, store, chunks[side], indices)

    max_right_norm = max(chunk.max_norm for chunk in chunks["right"])
    pair_bytes = estimate_carried_row_bytes(*chunks.values())
    inputs = InputSummary(row_counts["left"], row_counts["right"], max_right_norm, pair_bytes, draw_sample)
    return Planner(request, resources, executor.thread_count, inputs)


def create_job(
    planner: Planner,
    store: Store,
    label: str,
    chunks: dict[Side, list[Chunk]],
    plan: Plan,
    geometry: Geometry,
    prebuilt_shards: PrebuiltShards | None = None,
) -> JobContext:
    """Store `geometry` under `label`, and return the job's context."""
    if plan.warning:
        logging.getLogger("netjoin").warning("netjoin: %s", plan.warning)
    request, embedding = planner.request, geometry.transform.embedding
    dtypes = [descr_to_dtype(chunk.dtype) for side in chunks for chunk in chunks[side] if chunk.row_count]
    job = JobContext(
        store=store,
        label=label,
        options=request.options,
        plan=plan,
        resources=planner.resources,
        embedding=embedding,
        predicates=request.predicates,
        dtype=find_widest_dtype(dtypes),
        left_row_count=request.left.row_count,
        is_symmetric=request.has_identical_sides and embedding.space.is_symmetric,
        prebuilt_shards=prebuilt_shards,
    )
    save_geometry(job.shard_files, geometry)
    return job


def plan_job(
    executor: Executor,
    store: Store,
    request: Request,
    resources: Resources,
    label: str,
    chunks: dict[Side, list[Chunk]],
) -> JobContext:
    """Plan a join of `chunks`, with the prebuilt shards of an index if they suit it."""
    planner = create_planner(executor, store, request, resources, chunks)
    if index := find_usable_index(request):
        outcome = plan_with_index(planner, executor, store, index)
        if isinstance(outcome, IndexPlan):
            return create_job(planner, store, label, chunks, *outcome)
        planner.reasons["index"] = f"the index's rows are partitioned again: {outcome}"
    return create_job(planner, store, label, chunks, *planner.plan_from_sample(planner.draw_sample()))
