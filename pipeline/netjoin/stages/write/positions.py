"""The `position` column. It needs both rows of a pair, so each left row is sent to the chunk of its right row."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin.execution import Executor
from netjoin.job.results import ResultPartition
from netjoin.stages.write.destination import PartWriter
from netjoin.storage import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.chunks import Chunk, find_overlapping_chunks
from netjoin.storage.row_lookup import find_chunk_indices, locate_rows, read_vectors

_BYTES_PER_PAIR = 40  # of the memory that a task has for each of its `max_pairs`
_REQUEST_OVERHEAD_BYTES = 24  # three int64 columns
_MIN_BATCH_PAIRS = 64


class _PositionContext(NamedTuple):
    space: Any  # of points and shapes
    requests: Shuffle  # left rows, by right chunk
    replies: Shuffle  # positions, by output part


def _request_positions(task: tuple[_PositionContext, int, ResultPartition, list[Chunk], Array]) -> list[MapOutput]:
    context, part_index, partition, left, first_rows = task
    store, batch_pairs = context.requests.store, context.requests.rows_per_hop
    left_rows, right_rows, _ = partition.load(store)
    map_outputs = []
    for start in range(0, partition.pair_count, batch_pairs):
        pair_indices = np.arange(start, min(start + batch_pairs, partition.pair_count))
        columns = {
            "values": read_vectors(store, left, left_rows[pair_indices]).values,
            "row": right_rows[pair_indices],
            "pair": pair_indices,
            "part": np.full(len(pair_indices), part_index),
        }
        chunk_indices = find_chunk_indices(first_rows, right_rows[pair_indices])
        map_outputs.append(context.requests.send_rows(f"{part_index}-{start}", chunk_indices, columns))
    return map_outputs


def _send_positions(task: tuple[_PositionContext, Chunk, int, ShufflePartition]) -> MapOutput:
    context, chunk, batch_index, partition = task
    requests = partition.gather_columns()
    right, right_indices = locate_rows(partition.store, chunk, requests["row"])
    left_indices = np.arange(len(right_indices), dtype=np.int32)
    positions = context.space.compute_positions(
        requests["values"], right.values, left_indices, right_indices.astype(np.int32)
    )
    columns = {"pair": requests["pair"], "position": positions}
    return context.replies.send_rows(f"{chunk.first_row}-{batch_index}", requests["part"], columns)


def compute_positions(
    executor: Executor,
    writer: PartWriter,
    partitions: list[ResultPartition],
    left: list[Chunk],
    right: list[Chunk],
    max_pairs: int,
) -> list[ShufflePartition]:
    """Return the positions of each partition's pairs."""
    space: Any = writer.space
    itemsize = max((np.dtype(chunk.dtype).itemsize for chunk in left), default=1)
    request_bytes = space.width * itemsize + _REQUEST_OVERHEAD_BYTES
    batch_pairs = max(max_pairs * _BYTES_PER_PAIR // request_bytes, _MIN_BATCH_PAIRS)
    requests = Shuffle(writer.store, "position-requests", len(right), batch_pairs)
    context = _PositionContext(space, requests, Shuffle(writer.store, "positions", len(partitions), batch_pairs))
    first_rows = np.array([chunk.first_row for chunk in right])
    request_tasks = [
        (context, part_index, partition, find_overlapping_chunks(left, partition.start, partition.stop), first_rows)
        for part_index, partition in enumerate(partitions)
    ]
    outputs = executor.map("request positions", _request_positions, request_tasks)
    chunk_requests = requests.collect_partitions(executor, [table for map_outputs in outputs for table in map_outputs])
    reply_tasks = [
        (context, chunk, batch_index, batch)
        for chunk, requested in zip(right, chunk_requests, strict=True)
        for batch_index, batch in enumerate(requested.split(batch_pairs))
    ]
    reply_outputs = executor.map("position", _send_positions, reply_tasks)
    requests.clear()
    return context.replies.collect_partitions(executor, reply_outputs)


def create_position_column(
    replies: ShufflePartition, arrow_type: pa.DataType, row_count: int, valid: Array | None
) -> pa.Array:
    """Return a part's `position` column. The mask `valid`, if given, selects the rows that are pairs."""
    if not replies.blocks:
        return pa.nulls(row_count, arrow_type)
    columns = replies.gather_columns()
    positions = np.empty_like(columns["position"])
    positions[columns["pair"]] = columns["position"] + 0.0  # turns -0 into 0
    column = to_arrow(positions.ravel())
    if pa.types.is_list(arrow_type):
        column = pa.FixedSizeListArray.from_arrays(column, positions.shape[1]).cast(arrow_type)
    return column if valid is None else column.take(to_arrow(np.cumsum(valid) - 1, valid_mask=valid))
