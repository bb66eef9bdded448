"""Writing a join's result partitions as output parts, in the form that `how` specifies."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow, to_numpy
from netjoin.common.row_bytes import compute_row_bytes, split_by_bytes
from netjoin.execution import Executor
from netjoin.job.results import ResultPartition
from netjoin.stages.write.carried_columns import CarriedColumns, fetch_right_rows
from netjoin.stages.write.destination import Part, PartLimits, PartWriter
from netjoin.stages.write.positions import compute_positions, create_position_column
from netjoin.storage import ShufflePartition
from netjoin.storage.memory_budget import MemoryBudget

_OVERSIZED_FACTOR = 2  # of `max_bytes`: a larger part is written while no other task runs


class _WriteTask(NamedTuple):
    writer: PartWriter
    how: str
    part_index: int
    partition: ResultPartition
    left: CarriedColumns
    right: CarriedColumns
    right_replies: ShufflePartition | None  # None: the right columns are loaded whole
    positions: ShufflePartition | None = None


def _read_right_columns(task: _WriteTask, row_ids: Array, valid: Array | None) -> list[pa.ChunkedArray]:
    """Return the carried columns of `row_ids`, which are null outside the mask `valid`."""
    right = task.right
    if not right.names:
        return []
    if not task.partition.pair_count:
        return [pa.nulls(len(row_ids), field.type) for field in list(task.writer.schema)[-len(right.names) :]]
    if task.right_replies is None:
        return list(right.load_all_rows(task.writer.store).take(to_arrow(row_ids, valid_mask=valid)).columns)
    replies, selection = task.right_replies.gather_columns(), slice(None) if valid is None else valid
    _, distinct_indices = np.unique(row_ids[selection], return_inverse=True)
    reply_indices = np.zeros(len(row_ids), np.int64)
    reply_indices[selection] = np.argsort(replies.pop("row"), kind="stable")[distinct_indices]
    indices = to_arrow(reply_indices, valid_mask=valid)
    return [column.take(indices) for column in replies.values()]


def _measure_right_rows(task: _WriteTask, row_ids: Array) -> Array:
    if not (task.right.names and len(row_ids)):
        return np.zeros(len(row_ids), np.int64)
    if task.right_replies is not None:  # they hold the sizes
        return to_numpy(_read_right_columns(task, row_ids, None)[0], np.int64)
    store = task.writer.store
    table = task.right.load_all_rows(store)
    return store.get_or_load("right row bytes", lambda: compute_row_bytes(table.columns, len(table)))[row_ids]


def _read_selected_rows(task: _WriteTask) -> Array:
    """Return the partition's left rows that are neither filtered out nor rejected."""
    parts = (chunk.read_selected_rows(task.writer.store) for chunk in task.left.chunks)
    row_ids = np.concatenate([np.empty(0, np.int64), *parts])
    return row_ids[(task.partition.start <= row_ids) & (row_ids < task.partition.stop)]


def _split_partition(arguments: tuple[_WriteTask, int]) -> list[tuple[ResultPartition, int]]:
    """Return consecutive partitions whose carried columns take at most `max_bytes`, each with its bytes."""
    task, max_bytes = arguments
    store, partition = task.writer.store, task.partition
    matches = partition.load(store)
    selected_rows = _read_selected_rows(task) if task.how in ("left", "anti") else np.empty(0, np.int64)
    starts, counts = matches.find_ranges(selected_rows)
    insertion_indices = starts[counts == 0]
    left_rows = np.insert(matches.left_rows, insertion_indices, selected_rows[counts == 0])
    ranks = np.insert(partition.compute_ranks(matches), insertion_indices, 0)
    row_bytes = np.insert(_measure_right_rows(task, matches.right_rows), insertion_indices, 0)
    row_bytes += task.left.measure_rows(store, left_rows)
    sized_partitions, first_pair = [], 0
    for rows in split_by_bytes(row_bytes, max_bytes):
        part = ResultPartition(
            name=partition.name,
            start=int(left_rows[rows.start]),
            stop=int(left_rows[rows.stop - 1]) + 1,
            pair_count=int(np.count_nonzero(ranks[rows])),
            matched_row_count=int(np.count_nonzero(ranks[rows] == 1)),
            rank_offset=max(int(ranks[rows.start]) - 1, 0),
            first_pair=first_pair,
        )
        sized_partitions.append((part, int(row_bytes[rows].sum())))
        first_pair += part.pair_count
    return sized_partitions


def _write_partition(task: _WriteTask) -> pa.Table | int:
    writer, store = task.writer, task.writer.store
    matches = task.partition.load(store)
    if task.how in ("semi", "anti"):
        selected_rows = _read_selected_rows(task)
        _, counts = matches.find_ranges(selected_rows)
        row_ids = selected_rows[(counts > 0) == (task.how == "semi")]
        return writer.write_columns(task.part_index, [to_arrow(row_ids), *task.left.read_rows(store, row_ids)])
    left_rows, valid = matches.left_rows, None
    pair_columns = [matches.right_rows, task.partition.compute_ranks(matches), matches.distances]
    if task.how == "left":
        selected_rows = _read_selected_rows(task)
        starts, counts = matches.find_ranges(selected_rows)
        if len(insertion_indices := starts[counts == 0]):
            valid = np.insert(np.ones(len(left_rows), bool), insertion_indices, False)
            left_rows = np.insert(left_rows, insertion_indices, selected_rows[counts == 0])
            pair_columns = [np.insert(column, insertion_indices, 0) for column in pair_columns]
    columns = [to_arrow(left_rows), *(to_arrow(column, valid_mask=valid) for column in pair_columns)]
    if task.positions is not None:
        arrow_type = writer.schema.field("position").type
        columns.append(create_position_column(task.positions, arrow_type, len(left_rows), valid))
    columns += task.left.read_rows(store, left_rows)
    columns += _read_right_columns(task, pair_columns[0], valid)
    return writer.write_columns(task.part_index, columns)


def _count_output_rows(partition: ResultPartition, how: str) -> int:
    """Return an upper bound on the rows of a partition's part."""
    unmatched_count = partition.stop - partition.start - partition.matched_row_count
    return partition.pair_count + (unmatched_count if how in ("left", "anti") else 0)


def write_matches(
    executor: Executor,
    writer: PartWriter,
    how: str,
    partitions: list[ResultPartition],
    left: CarriedColumns,
    right: CarriedColumns,
    limits: PartLimits,
    budget: MemoryBudget,
) -> list[Part]:
    """Write the output parts, and reserve the bytes of their carried columns from `budget`."""

    def create_tasks(task_partitions: list[ResultPartition], sizes_only: bool) -> list[_WriteTask]:
        replies = fetch_right_rows(executor, writer.store, task_partitions, right, limits, sizes_only)
        task_right = right if replies[0] is None else right._replace(chunks=[])
        return [
            _WriteTask(writer, how, index, part, left.select_range(part.start, part.stop), task_right, replies[index])
            for index, part in enumerate(task_partitions)
        ]

    if not (partitions := [partition for partition in partitions if partition.stop > partition.start]):
        return []
    # Partitions are sized by the mean row, so they are measured wherever the longest rows could overfill a part.
    pair_bytes = left.get_max_row_bytes(writer.schema, "left") + right.get_max_row_bytes(writer.schema, "right")
    row_counts = [_count_output_rows(partition, how) for partition in partitions]
    output_bytes = sum(row_counts) * pair_bytes if any(row_counts) else 0
    oversized_indices: list[int] = []
    if output_bytes and (max(row_counts) * pair_bytes > limits.max_bytes or output_bytes > budget.available_bytes):
        split_tasks = [(task, limits.max_bytes) for task in create_tasks(partitions, sizes_only=True)]
        sized_partitions = [pair for pairs in executor.map("measure", _split_partition, split_tasks) for pair in pairs]
        part_bytes = np.array([byte_count for _, byte_count in sized_partitions], np.int64)
        oversized_indices = np.flatnonzero(part_bytes > _OVERSIZED_FACTOR * limits.max_bytes).tolist()
        output_bytes = int(part_bytes.sum())
        partitions = [partition for partition, _ in sized_partitions] or partitions
    budget.reserve_bytes(output_bytes)
    tasks = create_tasks(partitions, sizes_only=False)
    if "position" in writer.schema.names:
        positions = compute_positions(executor, writer, partitions, left.chunks, right.chunks, limits.max_pairs)
        tasks = [task._replace(positions=replies) for task, replies in zip(tasks, positions, strict=True)]
    # A row cannot be split, so one that is far larger than a part is written while no other task runs.
    outputs = {index: executor.map("publish", _write_partition, [tasks[index]])[0] for index in oversized_indices}
    tasks = [task for task in tasks if task.part_index not in outputs]
    outputs.update(
        zip([task.part_index for task in tasks], executor.map("publish", _write_partition, tasks), strict=True)
    )
    return writer.resolve_parts([outputs[index] for index in sorted(outputs)])
