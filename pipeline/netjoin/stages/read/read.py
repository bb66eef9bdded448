"""Copying the inputs into the store as validated chunks, so that each input is read only once."""

import math
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
from numpy.lib.format import dtype_to_descr

from netjoin.common.row_bytes import compute_row_bytes
from netjoin.execution import Executor, raise_if_cancelled
from netjoin.index_format.rows import find_usable_index
from netjoin.inputs import Batch, Piece, Source
from netjoin.inputs.formats.parquet.piece_sizes import measure_reader_bytes
from netjoin.job.batch_reader import BatchReader
from netjoin.planning.resources import Resources, compute_chunk_rows
from netjoin.request.request import Request
from netjoin.stages.read.key_encoding import get_chunk_dictionary
from netjoin.stages.read.rejected_rows import RejectedRows, write_rejected_rows
from netjoin.storage import Store
from netjoin.storage.chunks import Chunk, points_to_columns
from netjoin.storage.memory_budget import MemoryBudget
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.base import Side

_MAX_INSPECTED_PAGE_BYTES = 1 << 30  # with more than this for each thread, page headers are not read
_RAGGED_COPIES = 3  # in a chunk, a shuffle and a shard
_CHUNKS_PER_TASK = 2


class _ReadTask(NamedTuple):
    store: Store
    reader: BatchReader
    piece: Piece
    chunk_rows: int
    is_source_in_memory: bool
    budget: MemoryBudget
    max_page_bytes: float


class _Deferred(NamedTuple):
    """A piece was not read, because its Parquet pages take more than one thread's part of the memory."""

    page_bytes: int


def _write_chunk(task: _ReadTask, batch: Batch) -> Chunk:
    reader, store = task.reader, task.store
    points, selected_mask, dictionaries, errors = reader.decode_batch(batch)
    name, row_count = f"input-{reader.side}-{batch.first_row}", len(selected_mask)
    values, norms = points.vectors
    carried = batch.carried.select(reader.carried_columns)
    row_bytes = compute_row_bytes(carried.columns, row_count)
    carried_bytes = max(int(row_bytes.sum()), carried.nbytes)
    item_count = len(values.items) if isinstance(values, Ragged) else 0
    unplanned_item_count = max(item_count - row_count * (task.piece.vectors.dimensions or 1), 0)
    task.budget.reserve_bytes(
        carried_bytes
        + sum(dictionary.nbytes for dictionary in dictionaries.values())
        + _RAGGED_COPIES * unplanned_item_count * values.dtype.itemsize
    )
    if errors:
        task.budget.reserve_bytes(write_rejected_rows(store, name, batch.first_row, errors))
    if len(points):
        store.write(name, points_to_columns(points))
        for key_index, dictionary in dictionaries.items():
            get_chunk_dictionary(name, key_index).save(store, pa.chunked_array([dictionary]))
    if reader.carried_columns:
        store.write(f"carried-{name}", dict(zip(reader.carried_columns, carried.columns, strict=True)))
    if not selected_mask.all():
        store.write(f"present-{name}", {"present": selected_mask})
    return Chunk(
        name=name,
        first_row=batch.first_row,
        input_row_count=row_count,
        selected_row_count=int(selected_mask.sum()),
        row_count=len(points),
        dtype=dtype_to_descr(values.dtype),
        max_norm=float(norms.max(initial=0)),
        carried_bytes=carried_bytes,
        item_count=item_count,
        max_row_bytes=int(row_bytes.max()),
        rejected_row_count=len(errors),
    )


def _read_piece(task: _ReadTask) -> list[Chunk] | _Deferred:
    columns, chunks = task.reader.columns, []
    if task.max_page_bytes < _MAX_INSPECTED_PAGE_BYTES:
        page_bytes = measure_reader_bytes(task.piece, columns, task.max_page_bytes)
        if page_bytes > task.max_page_bytes:
            return _Deferred(page_bytes)
    for batch in task.piece.read_batches(columns, task.chunk_rows):
        raise_if_cancelled()
        chunks.append(_write_chunk(task, batch))
    return chunks


def read_sources(
    executor: Executor,
    store: Store,
    sources: list[tuple[BatchReader, Source]],
    chunk_rows: int,
    max_batch_bytes: int,
    resources: Resources,
    budget: MemoryBudget | None = None,
) -> tuple[dict[Side, list[Chunk]], RejectedRows]:
    """Store each source as chunks of at most `chunk_rows`. Return them by side, and the rejected rows."""
    budget = budget or MemoryBudget(math.inf)
    page_bytes = resources.page_bytes / resources.thread_count
    tasks = [
        _ReadTask(
            store, reader, replace(piece, max_bytes=max_batch_bytes), chunk_rows, source.in_memory, budget, page_bytes
        )
        for reader, source in sources
        for piece in source.split_into_pieces(_CHUNKS_PER_TASK * chunk_rows)
    ]
    # Rows in the driver's memory reach a cluster through the store, not through its scheduler.
    driver_tasks = [task for task in tasks if task.is_source_in_memory and not executor.in_process]
    worker_tasks = [task for task in tasks if executor.in_process or not task.is_source_in_memory]
    outputs = [*map(_read_piece, driver_tasks), *executor.map("read", _read_piece, worker_tasks)]
    task_outputs = list(zip(driver_tasks + worker_tasks, outputs, strict=True))
    deferred = [(output.page_bytes, task.reader.side) for task, output in task_outputs if isinstance(output, _Deferred)]
    if deferred:
        required_bytes, side = max(deferred)
        resources.check_page_bytes(required_bytes, side)
        budget.check_available(required_bytes)
    chunks: dict[Side, list[Chunk]] = {reader.side: [] for reader, _ in sources}
    for task, output in task_outputs:
        if isinstance(output, _Deferred):  # its pages fit only while no other task runs
            (output,) = executor.map("read", _read_piece, [task._replace(max_page_bytes=math.inf)])
        assert not isinstance(output, _Deferred)
        chunks[task.reader.side] += output
    return chunks, RejectedRows(store, chunks)


def read_inputs(
    executor: Executor, store: Store, request: Request, resources: Resources, budget: MemoryBudget | None = None
) -> tuple[dict[Side, list[Chunk]], RejectedRows]:
    """Return each side's chunks, and the rejected rows. An index and a self-join's right side need no reading."""
    index = find_usable_index(request)
    sides: list[Side] = ["left"] if request.has_identical_sides or index else ["left", "right"]
    sources = [
        (BatchReader.from_request(request, side), side_input.source)
        for side, side_input in zip(sides, request.inputs, strict=False)
    ]
    chunk_rows = compute_chunk_rows(request, resources)
    chunks, rejected_rows = read_sources(executor, store, sources, chunk_rows, resources.batch_bytes, resources, budget)
    return {"left": chunks["left"], "right": index.chunks if index else chunks[sides[-1]]}, rejected_rows
