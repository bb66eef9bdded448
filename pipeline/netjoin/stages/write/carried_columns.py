"""Fetching the carried columns of matched rows: the left ones from local chunks, and the right ones by a shuffle."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin.common.row_bytes import compute_row_bytes, get_fixed_width, split_by_bytes
from netjoin.execution import Executor
from netjoin.job.results import ResultPartition
from netjoin.stages.write.destination import PartLimits
from netjoin.storage import Columns, MapOutput, Shuffle, ShufflePartition, Store
from netjoin.storage.chunks import Chunk, find_overlapping_chunks, group_rows_by_chunk, read_carried
from netjoin.storage.row_lookup import find_chunk_indices


class CarriedColumns(NamedTuple):
    """The columns of one side that the output includes, and the chunks that hold them."""

    names: list[str]
    chunks: list[Chunk]

    def select_range(self, start: int, stop: int) -> Self:
        """Return only the chunks that overlap the rows in [start, stop), so that a task stays small."""
        return self._replace(chunks=find_overlapping_chunks(self.chunks, start, stop))

    def read_rows(self, store: Store, row_ids: Array) -> list[pa.ChunkedArray]:
        """Return the columns of the ascending `row_ids`. Chunks are read one at a time, since few rows may be used."""
        if not self.names:
            return []
        tables = (
            read_carried(store, [chunk], self.names).take(to_arrow(chunk_rows - chunk.first_row))
            for chunk, chunk_rows in group_rows_by_chunk(self.chunks, row_ids)
        )
        return list(pa.concat_tables(tables).columns)

    def measure_rows(self, store: Store, row_ids: Array) -> Array:
        """Return the bytes that `read_rows` would return for each row."""
        if not self.names:
            return np.zeros(len(row_ids), np.int64)
        parts = []
        for chunk, chunk_rows in group_rows_by_chunk(self.chunks, row_ids):
            row_bytes = compute_row_bytes(chunk.read_carried(store, self.names).columns, chunk.input_row_count)
            parts.append(row_bytes[chunk_rows - chunk.first_row])
        return np.concatenate(parts)

    def get_max_row_bytes(self, schema: pa.Schema, side: str) -> float:
        widths = [get_fixed_width(schema.field(f"{side}_{name}").type) for name in self.names]
        if None in widths:
            return max((chunk.max_row_bytes for chunk in self.chunks), default=0)
        return sum(filter(None, widths))

    def load_all_rows(self, store: Store) -> pa.Table:
        """Return the right side's columns whole, from the process's cache."""
        return store.get_or_load("right columns", lambda: read_carried(store, self.chunks, self.names).combine_chunks())


class _ReplyTask(NamedTuple):
    replies: Shuffle
    names: list[str]
    chunk: Chunk
    batch_index: int
    requests: ShufflePartition
    max_bytes: int
    sizes_only: bool


def _request_rows(task: tuple[Shuffle, Array, int, ResultPartition]) -> MapOutput:
    requests, first_rows, part_index, partition = task
    # Without `return_inverse`, NumPy hashes, which is slower.
    row_ids, _ = np.unique(partition.load(requests.store).right_rows, return_inverse=True)
    columns = {"row": row_ids, "part": np.full(len(row_ids), part_index)}
    return requests.send_rows(part_index, find_chunk_indices(first_rows, row_ids), columns)


def _send_rows(task: _ReplyTask) -> list[MapOutput]:
    requests, table = task.requests.gather_columns(), read_carried(task.replies.store, [task.chunk], task.names)
    if task.sizes_only:
        table = pa.Table.from_arrays([to_arrow(compute_row_bytes(table.columns, len(table)))], ["bytes"])
    indices = requests["row"] - task.chunk.first_row
    row_bytes = compute_row_bytes(table.columns, len(table))[indices]
    map_outputs = []
    for batch in split_by_bytes(row_bytes, task.max_bytes):  # many parts may request one large row
        rows = table.take(to_arrow(indices[batch]))
        columns: Columns = {f"right {index}": column for index, column in enumerate(rows.columns)}
        columns["row"] = requests["row"][batch]
        sender = f"{task.chunk.first_row}-{task.batch_index}-{batch.start}"
        map_outputs.append(task.replies.send_rows(sender, requests["part"][batch], columns, row_bytes[batch]))
    return map_outputs


def fetch_right_rows(
    executor: Executor,
    store: Store,
    partitions: list[ResultPartition],
    right: CarriedColumns,
    limits: PartLimits,
    sizes_only: bool,
) -> Sequence[ShufflePartition | None]:
    """Return the columns of each partition's distinct right rows, or with `sizes_only` just the bytes of each row.

    The entries are None if the right columns are so small that every worker loads them whole.
    """
    if not right.names or sum(chunk.carried_bytes for chunk in right.chunks) <= limits.broadcast_bytes:
        return [None] * len(partitions)
    label, max_pairs = "size" if sizes_only else "column", limits.max_pairs
    requests = Shuffle(store, f"{label}-requests", len(right.chunks), max_pairs)
    replies = Shuffle(store, f"{label}-replies", len(partitions), max_pairs, limits.max_bytes / max_pairs)
    first_rows = np.array([chunk.first_row for chunk in right.chunks])
    request_tasks = [(requests, first_rows, index, partition) for index, partition in enumerate(partitions)]
    chunk_requests = requests.collect_partitions(executor, executor.map("request", _request_rows, request_tasks))
    reply_tasks = [
        _ReplyTask(replies, right.names, chunk, batch_index, batch, limits.max_bytes, sizes_only)
        for chunk, requested in zip(right.chunks, chunk_requests, strict=True)
        for batch_index, batch in enumerate(requested.split(max_pairs))
    ]
    outputs = executor.map("fetch", _send_rows, reply_tasks)
    return replies.collect_partitions(executor, [table for map_outputs in outputs for table in map_outputs])
