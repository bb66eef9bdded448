"""The memory model: which store a job uses, how large a task may be, and how much a process may cache."""

import math
from bisect import bisect
from dataclasses import dataclass
from typing import Protocol

from netjoin.common.memory_scope import LIMIT_COVERS_PROCESS
from netjoin.errors import OptionError
from netjoin.index_format.rows import StoredSource
from netjoin.planning import cost_model
from netjoin.request.request import Request
from netjoin_workers.methods import METHODS

_MACHINE_FRACTION = 0.6  # of the machine's memory: the default limit
_KERNEL_BYTES = 140 * 10**6  # measured while compiling
_INTERPRETER_BYTES = 220 * 10**6  # measured: Python with our libraries

# Fractions of the limit less the reserved bytes. The remainder is for the allocators' fragmentation.
_TASK_FRACTION = 0.4
_CACHE_FRACTION = 0.4
_IN_MEMORY_FRACTION = 0.75  # for a job that is held in memory whole
_PAGE_FRACTION = 0.6  # during the read stage: the cache's fraction and half of the tasks'
_PINNED_FRACTION = _CACHE_FRACTION / 2  # the cache keeps its other half for shards, whatever is pinned

_MIN_TASK_BYTES = 24 * 10**6
_MIN_SHARD_ROWS = 256
_MIN_RESUMABLE_SECONDS = 60.0  # a shorter job is cheaper to repeat than to checkpoint
_MAX_SAMPLE_BYTES = 2 * 10**9  # bounds the driver's memory on a large machine

# The copies that a task holds at its peak.
_BATCH_COPIES = 8  # of an input batch
_PART_COPIES = 4  # of an output part
_DICTIONARY_COPIES = 6  # of the distinct values that it encodes

# An Arrow string array holds under 2 GiB.
_MAX_BATCH_BYTES = 1 << 28
_MAX_PART_BYTES = 1 << 30

_MAX_TASK_PAIRS = 1 << 20
_TASK_PAIR_BYTES = 160  # a pair with its sorted copies
_RESULT_PAIR_BYTES = 110  # a pair as a candidate, a match and an output row
_DEDUP_SORT_ROW_BYTES = 40  # to order rows by a `keep` column

# A query's working arrays during search, besides two copies of its values.
_QUERY_BYTES_PER_DIMENSION = 12  # coordinates and codes
_QUERY_BYTES_PER_NEIGHBOUR = 60  # candidate lists and the top k
_QUERY_FIXED_BYTES = 1800  # probe lists and scalars

# A loaded row, besides its values.
LOADED_BYTES_PER_DIMENSION = 7  # float32 coordinates, and codes at a few scales
_LOADED_FIXED_BYTES = 100

_CHUNK_VALUES = 1 << 21  # so that a chunk stays in the CPU cache
_MAX_CHUNK_ROWS = 1 << 16
_MIN_CHUNK_ROWS = 16
_MAX_CHUNKS = 20_000  # the driver holds a record for each
_CHUNK_BYTES_PER_DIMENSION = 48  # while a batch is decoded and validated
_CHUNK_ROW_OVERHEAD_BYTES = 500  # mostly the Python objects that describe an invalid row


class Machine(Protocol):
    """The part of an executor that the memory model reads."""

    thread_count: int
    threads_per_worker: int
    in_process: bool
    memory_bytes: int


@dataclass(frozen=True)
class Resources:
    """The memory budgets of one process."""

    in_memory: bool  # False: a Parquet store
    reserved_bytes: int  # for the interpreter and the compiler
    task_bytes: int
    cache_bytes: int
    task_row_bytes: int  # for each row of a query shard, while it is searched
    index_row_bytes: int  # for each row of a loaded data shard, beyond its codes
    job_bytes: int  # if the whole job is held in memory
    thread_count: int
    spills: bool = False  # in memory, but with matches that may have to go to disk
    unplanned_bytes: float = math.inf  # in memory: available for carried columns, keys, rejected rows and long rows
    max_pinned_bytes: float = math.inf  # on disk: for the geometry and the shard bounds
    disk_reason: str = "the caller requires a store on disk"  # why `in_memory` is False

    @property
    def max_shard_rows(self) -> int:
        return self.task_bytes // self.task_row_bytes

    @property
    def batch_bytes(self) -> int:
        """The limit on the carried, key and filter columns of one input batch, and so of one chunk."""
        return min(self.task_bytes // _BATCH_COPIES, _MAX_BATCH_BYTES)

    @property
    def part_bytes(self) -> int:
        """The limit on the carried columns of one output part."""
        return min(self.task_bytes // _PART_COPIES, _MAX_PART_BYTES)

    @property
    def broadcast_bytes(self) -> int:
        """The limit on right columns that every worker loads whole."""
        return min(self.cache_bytes // 2, _MAX_PART_BYTES)

    @property
    def dictionary_bytes(self) -> int:
        """The limit on the distinct values that one task encodes."""
        return min(self.task_bytes // _DICTIONARY_COPIES, _MAX_PART_BYTES)

    @property
    def page_bytes(self) -> int:
        """The limit on the Parquet pages that all threads decode. No shard is loaded during the read stage."""
        return max(int(self.cache_bytes * _PAGE_FRACTION / _CACHE_FRACTION), _MIN_TASK_BYTES)

    @property
    def sample_bytes(self) -> int:
        """The limit on a sample in the driver, which holds it while no task runs."""
        return min(self.thread_count * self.task_bytes, _MAX_SAMPLE_BYTES)

    @property
    def peak_bytes(self) -> int:
        on_disk_bytes = min(self.job_bytes, self.cache_bytes + self.thread_count * self.task_bytes)
        return self.reserved_bytes + (self.job_bytes if self.in_memory else on_disk_bytes)

    def compute_max_pairs(self, carried_row_bytes: int) -> int:
        """Return the most pairs that one task may sort or write."""
        pair_bytes = _TASK_PAIR_BYTES + _PART_COPIES * carried_row_bytes
        return max(min(self.task_bytes // pair_bytes, _MAX_TASK_PAIRS), 1)

    def check_page_bytes(self, required_bytes: int, side: str) -> None:
        if required_bytes > self.page_bytes:
            raise OptionError(
                f"Decoding the Parquet pages of the {side} input takes {required_bytes / 1e6:,.0f} MB. Raise "
                f"`memory_limit` to {_round_up_to_megabytes(self.reserved_bytes + required_bytes / _PAGE_FRACTION)}MB "
                "or more, or write the input with smaller pages or row groups."
            )

    def compute_limit_megabytes(self, pinned_bytes: float) -> int:
        """Return a `memory_limit` under which the cache can pin `pinned_bytes`."""
        return _round_up_to_megabytes(self.reserved_bytes + pinned_bytes / _PINNED_FRACTION)


def _round_up_to_megabytes(byte_count: float) -> int:
    return math.ceil(byte_count / 1e7) * 10


def compute_chunk_rows(request: Request, resources: Resources) -> int:
    """Return the rows of a chunk: few enough for the CPU cache, unless that makes too many chunks."""
    row_count = max(
        min(_CHUNK_VALUES // request.dimensions, _MAX_CHUNK_ROWS),
        max(request.left.row_count, request.right.row_count) // _MAX_CHUNKS,
    )
    row_bytes = _CHUNK_BYTES_PER_DIMENSION * request.dimensions + _CHUNK_ROW_OVERHEAD_BYTES
    row_bytes += _PART_COPIES * request.carried_row_bytes
    return max(min(row_count, resources.task_bytes // row_bytes), _MIN_CHUNK_ROWS)


def _compute_dedup_bytes(request: Request) -> int:
    """Return the bytes of the arrays with an entry for every row. One task holds them, while nothing else is loaded."""
    if (dedup := request.options.dedup) is None:
        return 0
    index_bytes = 4 if request.left.row_count < 2**31 else 8
    return request.left.row_count * (index_bytes + (0 if dedup.column is None else _DEDUP_SORT_ROW_BYTES))


def _compute_stored_chunk_bytes(request: Request) -> int:
    """Return the bytes to read an index's largest chunk, which was sized under the limit of the job that wrote it."""
    if not isinstance(request.right, StoredSource):
        return 0
    return _PART_COPIES * max((chunk.carried_bytes for chunk in request.right.chunks), default=0)


class _TaskModel:
    """The bytes of a search task, as a function of its shard's rows."""

    def __init__(self, request: Request) -> None:
        options, dimensions = request.options, request.dimensions
        self._request = request
        self.method = options.method or METHODS[options.space.methods[0]]()  # "auto" selects none much larger
        self.k = min(options.k or 0, request.right.row_count)
        self.value_bytes = dimensions * max(request.left.itemsize, request.right.itemsize, 4)
        self.query_row_bytes = 2 * self.value_bytes + _QUERY_BYTES_PER_DIMENSION * dimensions + _QUERY_FIXED_BYTES
        self.query_row_bytes += _QUERY_BYTES_PER_NEIGHBOUR * self.k

    def estimate_bytes(self, row_count: int) -> float:
        indexed_row_count = min(row_count, self._request.right.row_count + 1)
        index_bytes = self.method.estimate_index_bytes(indexed_row_count, self._request.dimensions)
        return row_count * self.query_row_bytes + 2 * index_bytes  # building an index may take twice its size

    def estimate_index_row_bytes(self, task_bytes: int) -> int:
        """Return the method's index bytes for each row of the largest shard that fits in `task_bytes`."""
        request = self._request
        max_rows = request.options.shard_rows or self.method.traits.max_shard_rows or cost_model.MAX_SHARD_ROWS
        row_counts = range(1, min(max_rows, request.right.row_count + 1) + 1)
        row_count = bisect(row_counts, float(task_bytes), key=self.estimate_bytes)
        return math.ceil(self.method.estimate_index_bytes(row_count, request.dimensions) / row_count)


def _fit_threads(request: Request, model: _TaskModel, machine: Machine, memory_limit: int | None) -> tuple[int, int]:
    """Return the reserved and the available bytes, after lowering an in-process machine's threads to fit them.

    Raises OptionError, with a limit that works, if the smallest tasks do not fit.
    """
    options = request.options
    limit = memory_limit or int(machine.memory_bytes * _MACHINE_FRACTION)
    reserved_bytes = _KERNEL_BYTES + (_INTERPRETER_BYTES if LIMIT_COVERS_PROCESS.get() or not machine.in_process else 0)
    available_bytes = limit - reserved_bytes
    min_rows = max(_MIN_SHARD_ROWS, options.shard_rows or 0) if memory_limit is not None else _MIN_SHARD_ROWS
    min_task_bytes = max(_MIN_TASK_BYTES, model.estimate_bytes(min_rows), _compute_stored_chunk_bytes(request))
    if machine.in_process:
        max_thread_count = int(available_bytes * _TASK_FRACTION / min_task_bytes)
        machine.thread_count = machine.threads_per_worker = max(1, min(machine.thread_count, max_thread_count))
    required_bytes = max(
        min_task_bytes * machine.threads_per_worker / _TASK_FRACTION,
        (_compute_dedup_bytes(request) + _MIN_TASK_BYTES) / (_TASK_FRACTION + _CACHE_FRACTION),
    )
    if available_bytes < required_bytes:
        alternatives = ", or lower `shard_rows`" if options.shard_rows else ""
        is_index_large = model.estimate_bytes(min_rows) > max(_MIN_TASK_BYTES, 2 * min_rows * model.query_row_bytes)
        if options.method and is_index_large:
            alternatives += f", or choose a smaller index than {model.method.spec}"
        raise OptionError(
            f"This job cannot run in {limit / 1e6:,.0f} MB. Raise `memory_limit` to "
            f"{_round_up_to_megabytes(reserved_bytes + required_bytes)}MB or more{alternatives}."
        )
    return reserved_bytes, available_bytes


def choose_resources(request: Request, machine: Machine, memory_limit: int | None, resumable: bool) -> Resources:
    """Return the budgets for `request`, and lower an in-process machine's thread count to what the limit allows."""
    model = _TaskModel(request)
    reserved_bytes, available_bytes = _fit_threads(request, model, machine, memory_limit)
    task_bytes = int(available_bytes * _TASK_FRACTION / machine.threads_per_worker)
    index_row_bytes = model.estimate_index_row_bytes(task_bytes)
    task_row_bytes = model.query_row_bytes + 2 * index_row_bytes

    row_count = cost_model.count_stored_rows(request)
    row_bytes = 2 * model.value_bytes + LOADED_BYTES_PER_DIMENSION * request.dimensions + _LOADED_FIXED_BYTES
    job_bytes = row_count * (row_bytes + request.carried_row_bytes) + request.right.row_count * index_row_bytes
    job_bytes += min(request.left.row_count, machine.thread_count * cost_model.MAX_SHARD_ROWS) * task_row_bytes

    # Without k, every pair may match. If no limit was set, the rows stay in memory and the matches spill to disk.
    pair_count = request.left.row_count * (model.k or request.right.row_count)
    result_bytes = pair_count * (_RESULT_PAIR_BYTES + request.carried_row_bytes)
    max_job_bytes = available_bytes * _IN_MEMORY_FRACTION
    spills = not model.k and memory_limit is None and 2 * job_bytes <= max_job_bytes < job_bytes + result_bytes
    job_bytes += int(max_job_bytes / 2) if spills else result_bytes
    estimated_carried_bytes = (row_count + pair_count) * request.carried_row_bytes

    disk_reason = None
    core_seconds = cost_model.estimate_job_seconds(request, request.options.mode)
    if not machine.in_process:
        disk_reason = "the workers of a cluster share no memory"
    elif job_bytes > max_job_bytes:
        disk_reason = f"the job may take {job_bytes / 1e6:,.0f} MB, and {max_job_bytes / 1e6:,.0f} MB are available"
    elif resumable and core_seconds > _MIN_RESUMABLE_SECONDS * machine.thread_count:
        disk_reason = f"the job may take over {_MIN_RESUMABLE_SECONDS:.0f} s, so it is checkpointed"
    return Resources(
        in_memory=disk_reason is None,
        spills=spills,
        unplanned_bytes=math.inf if spills else max_job_bytes - job_bytes + estimated_carried_bytes,
        reserved_bytes=reserved_bytes,
        task_bytes=task_bytes,
        cache_bytes=int(available_bytes * _CACHE_FRACTION),
        max_pinned_bytes=available_bytes * _PINNED_FRACTION,
        task_row_bytes=task_row_bytes,
        index_row_bytes=index_row_bytes,
        job_bytes=job_bytes,
        thread_count=machine.threads_per_worker,
        disk_reason=disk_reason or Resources.disk_reason,
    )
