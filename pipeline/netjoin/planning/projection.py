"""The projected tasks, files, bytes and seconds of a plan, with one function for each stage."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from netjoin.planning import cost_model
from netjoin.planning.layout import Layout
from netjoin.planning.resources import Resources, compute_chunk_rows
from netjoin.request.request import Request
from netjoin.storage import MemoryStore, ParquetStore

MIN_CERTIFY_TASKS = 16  # so that every core has work
TRUTH_TASKS_PER_THREAD = 6  # of a sample's exact join, whose tasks are uneven

_STORE_BYTES_PER_SECOND = 5e8  # for one thread
_SHARD_GROUPS_PER_QUERY = 4  # that an approximate search forwards a query to
_CERTIFY_TASK_SECONDS = 2
_ROW_OVERHEAD_BYTES = 16  # the row number and the norm
_SAMPLING_TASKS = 10  # of the plan and audit stages
_TUNING_TASKS = 8  # besides those of the exact joins of samples

# The store reads and writes of each value.
_PARTITION_TRANSFERS = 7  # into and out of the chunks, the shuffle and the shards
_HOP_TRANSFERS = 2
_APPROXIMATE_TRANSFERS = 6  # the passes of tuning, search and the recall check over the shards
_MIN_STORED_COPIES = 3  # a chunk, the shuffle and a shard
_PAIR_MOVED_BYTES = 130
_PAIR_DISK_BYTES = 60

# What the driver holds.
_SHUFFLE_BLOCK_BYTES = 130
_SHARD_SUMMARY_BYTES = 12_000
_SHARD_SUMMARY_BYTES_PER_DIMENSION = 30
_SAMPLE_VALUE_BYTES = 24


@dataclass(frozen=True)
class CostProjection:
    """The projected cost of a job."""

    shards: int  # data shards
    tasks: int
    files: int
    disk: int  # peak bytes of scratch files
    bytes_moved: int  # through the store
    memory: int  # peak bytes of one process
    driver_memory: int  # peak bytes
    output_rows: int
    seconds: float
    seconds_at_recall: float  # if the job ran with recall=0.95


class _StageCost(NamedTuple):
    task_count: int
    file_count: int = 0
    moved_bytes: float = 0
    shuffle_block_count: float = 0  # that the driver tracks


class _JobSize(NamedTuple):
    """The quantities that several stages' costs depend on."""

    request: Request
    layout: Layout
    mode: str
    in_memory: bool
    thread_count: int
    intrinsic_dimension: float | None
    chunk_count: int

    @property
    def data_shard_count(self) -> int:
        return max(self.layout.leaf_count, math.ceil(self.request.right.row_count / self.layout.shard_rows))

    @property
    def query_shard_count(self) -> int:
        return max(self.layout.leaf_count, math.ceil(self.request.left.row_count / self.layout.shard_rows))

    @property
    def shard_count(self) -> int:
        return self.data_shard_count + (0 if self.request.has_identical_sides else self.query_shard_count)

    @property
    def shard_group_count(self) -> int:
        return math.ceil(self.request.right.row_count / self.layout.shard_group_rows)

    @property
    def forwards_per_query(self) -> int:
        return min(self.shard_group_count - 1, _SHARD_GROUPS_PER_QUERY) if self.mode == "recall" else 0

    @property
    def result_partition_count(self) -> int:
        return math.ceil(self.request.left.row_count / self.layout.partition_rows)

    @property
    def pair_count(self) -> float:
        return self.request.left.row_count * self.layout.matches_per_row

    @property
    def value_bytes(self) -> int:
        request = self.request
        row_bytes = request.dimensions * max(request.left.itemsize, request.right.itemsize) + _ROW_OVERHEAD_BYTES
        return cost_model.count_stored_rows(request) * row_bytes

    def needs_two_hops(self, partition_count: int) -> bool:
        return partition_count > (MemoryStore if self.in_memory else ParquetStore).max_buckets


def _count_shuffle_blocks(sender_count: float, partition_count: float) -> float:
    is_direct = partition_count <= ParquetStore.max_buckets
    return sender_count * (partition_count if is_direct else 1.5 * math.sqrt(partition_count))


def _project_read(size: _JobSize) -> _StageCost:
    """A task writes two chunks, each with a second file for any carried columns."""
    files_per_chunk = 2 if any(side.carried for side in size.request.inputs) else 1
    return _StageCost(math.ceil(size.chunk_count / 2), size.chunk_count * files_per_chunk)


def _project_partition(size: _JobSize) -> _StageCost:
    """Routing tasks shuffle the rows to the leaves. Then a task builds each shard, in three files."""
    row_count = cost_model.count_stored_rows(size.request)
    routes_per_shard = 3 if size.in_memory else 0.7
    route_count = min(size.chunk_count, math.ceil(routes_per_shard * row_count / size.layout.shard_rows))
    hop_count = math.ceil(row_count / size.layout.shard_rows) if size.needs_two_hops(size.layout.leaf_count) else 0
    return _StageCost(
        task_count=route_count + hop_count + size.shard_count,
        file_count=route_count + hop_count + 3 * size.shard_count,
        moved_bytes=size.value_bytes * (_PARTITION_TRANSFERS + (_HOP_TRANSFERS if hop_count else 0)),
        shuffle_block_count=_count_shuffle_blocks(route_count, size.layout.leaf_count),
    )


def _project_tune(size: _JobSize) -> _StageCost:
    """Two samples are joined exactly: one to tune on, and one to check the recall."""
    if size.mode != "recall":
        return _StageCost(0)
    return _StageCost(_TUNING_TASKS + 2 * min(TRUTH_TASKS_PER_THREAD * size.thread_count, size.data_shard_count))


def _project_candidate_tasks(size: _JobSize, task_count: int, moved_bytes: float) -> _StageCost:
    """Return the cost of tasks that write about two files each, and send candidates to every result partition."""
    block_count = _count_shuffle_blocks(task_count, size.result_partition_count)
    return _StageCost(task_count, 2 * task_count, moved_bytes, block_count)


def _project_search(size: _JobSize) -> _StageCost:
    """A task searches each query shard."""
    transfers = _APPROXIMATE_TRANSFERS if size.mode == "recall" else 0
    return _project_candidate_tasks(size, size.query_shard_count, size.value_bytes * transfers)


def _project_forward(size: _JobSize) -> _StageCost:
    """A task searches each shard's worth of forwarded queries, which are written once and read once."""
    task_count = math.ceil(size.forwards_per_query * size.request.left.row_count / size.layout.shard_rows)
    return _project_candidate_tasks(size, task_count, size.value_bytes * 2 * size.forwards_per_query)


def _project_refine(size: _JobSize) -> _StageCost:
    """For each shard of a self-join in one shard group, one task proposes pairs and another merges them."""
    is_refined = size.mode == "recall" and size.request.has_identical_sides and size.shard_group_count == 1
    return _project_candidate_tasks(size, 2 * size.data_shard_count if is_refined else 0, 0)


def _project_certify(size: _JobSize) -> _StageCost:
    """With several shard groups, each query shard reloads the data shards that its bounds leave."""
    if size.mode == "recall":
        return _StageCost(0)
    request, width = size.request, size.layout.code_width
    seconds = cost_model.estimate_search_seconds(request, size.mode, width, size.intrinsic_dimension or width)
    min_task_count = min(MIN_CERTIFY_TASKS, size.query_shard_count * size.data_shard_count)
    task_count = min(max(round(seconds / _CERTIFY_TASK_SECONDS), min_task_count), cost_model.MAX_TASKS)
    scanned_fraction = seconds / max(cost_model.estimate_search_seconds(request, size.mode, width, math.inf), 1e-12)
    load_count = size.query_shard_count * math.sqrt(scanned_fraction) if size.shard_group_count > 1 else 1
    return _project_candidate_tasks(size, task_count, size.value_bytes * load_count)


def _project_reduce(size: _JobSize) -> _StageCost:
    """A task merges each result partition."""
    partition_count = size.result_partition_count
    task_count = partition_count + (2 * partition_count if size.needs_two_hops(partition_count) else 0)
    return _StageCost(task_count, task_count, _PAIR_MOVED_BYTES * size.pair_count)


def _project_write(size: _JobSize) -> _StageCost:
    """A task writes each result partition. Its output is no scratch file."""
    return _StageCost(size.result_partition_count)


def _project_stages(size: _JobSize) -> _StageCost:
    """Return the sum over all stages."""
    costs = [
        _project_read(size),
        _project_partition(size),
        _project_tune(size),
        _project_search(size),
        _project_forward(size),
        _project_refine(size),
        _project_certify(size),
        _project_reduce(size),
        _project_write(size),
        _StageCost(_SAMPLING_TASKS),
    ]
    total = _StageCost(*map(sum, zip(*costs, strict=True)))
    return total._replace(file_count=0, moved_bytes=0) if size.in_memory else total


def _project_seconds(size: _JobSize) -> float:
    core_seconds = cost_model.estimate_job_seconds(
        size.request, size.mode, size.layout.code_width, size.intrinsic_dimension
    )
    core_seconds += _project_stages(size).moved_bytes / _STORE_BYTES_PER_SECOND
    later_task_count = sum(stage(size).task_count for stage in (_project_forward, _project_refine, _project_certify))
    return core_seconds / min(size.thread_count, max(size.shard_count, later_task_count))


def project_cost(
    request: Request, resources: Resources, thread_count: int, layout: Layout, intrinsic_dimension: float | None
) -> CostProjection:
    """Return the projected cost of running `request` with `layout` on `thread_count` threads in all."""
    row_count = cost_model.count_stored_rows(request)
    chunk_count = math.ceil(row_count / compute_chunk_rows(request, resources))
    size = _JobSize(
        request, layout, request.options.mode, resources.in_memory, thread_count, intrinsic_dimension, chunk_count
    )
    total = _project_stages(size)
    shard_summary_bytes = _SHARD_SUMMARY_BYTES + _SHARD_SUMMARY_BYTES_PER_DIMENSION * request.dimensions
    summary_bytes = total.shuffle_block_count * _SHUFFLE_BLOCK_BYTES + size.shard_count * shard_summary_bytes
    sample_bytes = min(resources.sample_bytes, _SAMPLE_VALUE_BYTES * row_count * request.dimensions)
    driver_bytes = resources.reserved_bytes + max(summary_bytes, sample_bytes)
    stored_copies = max(_MIN_STORED_COPIES, 2 + size.forwards_per_query)
    disk_bytes = size.value_bytes * stored_copies + _PAIR_DISK_BYTES * size.pair_count
    return CostProjection(
        shards=size.data_shard_count,
        tasks=total.task_count,
        files=total.file_count,
        disk=0 if resources.in_memory else round(disk_bytes),
        bytes_moved=round(total.moved_bytes),
        memory=resources.peak_bytes,
        driver_memory=resources.peak_bytes if resources.in_memory else round(driver_bytes),
        output_rows=round(size.pair_count),
        seconds=_project_seconds(size),
        seconds_at_recall=_project_seconds(size._replace(mode="recall")),
    )
