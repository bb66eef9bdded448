"""The shuffle, which moves rows between tasks. Each sender writes one table, with a bucket for each partition.

With more partitions than `Store.max_buckets`, rows take two hops: a bucket first holds a range of partitions, and
"regroup" tasks then split it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.storage.store import Columns, RowSelection, Store, select_all_rows
from netjoin_workers.core.ragged import Ragged

_PARTITION_ID_COLUMN = "partition id"  # present only during the first of two hops
# The sender reorders columns this narrow. Otherwise each receiver would load the same cache lines for its few rows.
_MAX_NARROW_ROW_BYTES = 32


class MapOutput(NamedTuple):
    """The table that one sender wrote. Each array has one element for each bucket."""

    table_name: str
    bucket_keys: Array  # the partition ID or, in the first of two hops, the ID of a range of partitions
    row_counts: Array
    values_per_row: int
    mean_row_lengths: Array  # in ragged items, or in the sender's own unit


class ShuffleBlock(NamedTuple):
    """Rows `start` to `stop` of one bucket."""

    table_name: str
    bucket_index: int
    start: int
    stop: int
    mean_row_length: int = 0


@dataclass(frozen=True)
class ShufflePartition:
    """The rows sent to one partition, ordered by sender and then as they were sent."""

    store: Store
    blocks: list[ShuffleBlock]

    @property
    def row_count(self) -> int:
        return sum(block.stop - block.start for block in self.blocks)

    def split(self, max_rows: int, typical_row_length: float = math.inf) -> list[ShufflePartition]:
        """Return equal parts of at most `max_rows`, or none if the partition is empty.

        A row that is n times as long as `typical_row_length` counts as n rows.
        """
        if not self.blocks:
            return []
        row_weights = [max(round(block.mean_row_length / typical_row_length), 1) for block in self.blocks]
        weighted_blocks = list(zip(row_weights, self.blocks, strict=True))
        total_weight = sum(row_weight * (block.stop - block.start) for row_weight, block in weighted_blocks)
        part_weight = math.ceil(total_weight / math.ceil(total_weight / max_rows))
        parts: list[list[ShuffleBlock]] = []
        remaining_weight = 0
        for row_weight, (table_name, bucket_index, start, stop, mean_row_length) in weighted_blocks:
            while start < stop:
                if remaining_weight <= 0:
                    parts.append([])
                    remaining_weight = part_weight
                row_count = min(math.ceil(remaining_weight / row_weight), stop - start)
                parts[-1].append(ShuffleBlock(table_name, bucket_index, start, start + row_count, mean_row_length))
                start += row_count
                remaining_weight -= row_count * row_weight
        return [ShufflePartition(self.store, blocks) for blocks in parts]

    def __iter__(self) -> Iterator[RowSelection]:
        for block in self.blocks:
            yield self.store.read_bucket(block.table_name, block.bucket_index).slice_rows(block.start, block.stop)

    def gather_columns(self) -> Columns:
        """Read and concatenate all blocks. The partition must not be empty."""
        selections = list(self)
        if len(selections) == 1:
            return selections[0].gather_columns()
        return {name: _concatenate_column(selections, name) for name in selections[0].columns}


def _concatenate_column(selections: list[RowSelection], name: str) -> Array | Ragged | pa.ChunkedArray:
    """Concatenate one column. NumPy rows are copied once, and promoted to a common dtype."""
    first = selections[0].columns[name]
    if isinstance(first, Ragged):
        return Ragged.concatenate([selection.take_column(name) for selection in selections])
    if not isinstance(first, np.ndarray):
        chunks = [chunk for selection in selections for chunk in selection.take_column(name).chunks]
        return pa.chunked_array(chunks, first.type)
    dtype = np.result_type(*{selection.columns[name].dtype for selection in selections})
    result = np.empty((sum(map(len, selections)), *first.shape[1:]), dtype)
    start = 0
    for selection in selections:
        target = result[start : start + len(selection)]
        start += len(selection)
        if isinstance(selection.indices, slice) or selection.columns[name].dtype != dtype:
            target[:] = selection.take_column(name)
        else:
            selection.columns[name].take(selection.indices, axis=0, out=target, mode="clip")
    return result


def _sort_by_key(columns: Columns, keys: Array, key_count: int) -> RowSelection:
    """Return the rows in stable order of `keys`."""
    if not (np.diff(keys) < 0).any():
        return select_all_rows(columns)
    rows = RowSelection(columns, np.argsort(keys.astype(np.min_scalar_type(key_count)), kind="stable"))
    if all(
        isinstance(column, np.ndarray) and column[:1].nbytes <= _MAX_NARROW_ROW_BYTES for column in columns.values()
    ):
        return select_all_rows(rows.gather_columns())
    return rows


def _write_map_output(
    store: Store, table_name: str, keys: Array, columns: Columns, row_lengths: Array | None = None
) -> MapOutput:
    """Write a table with one bucket for each distinct value of `keys`."""
    counts = np.bincount(keys)
    bucket_keys = np.flatnonzero(counts)
    if len(bucket_keys):
        rows = _sort_by_key(columns, keys, len(counts))
        ends = np.cumsum(counts)
        buckets = (rows.slice_rows(int(ends[key] - counts[key]), int(ends[key])) for key in bucket_keys)
        store.write_buckets(table_name, buckets)
    values_per_row = sum(
        math.prod(column.shape[1:]) if isinstance(column, np.ndarray) else 1 for column in columns.values()
    )
    if ragged_lengths := [column.lengths for column in columns.values() if isinstance(column, Ragged)]:
        row_lengths = np.sum(ragged_lengths, axis=0)
    total_lengths = np.zeros_like(counts) if row_lengths is None else np.bincount(keys, row_lengths)
    row_counts = counts[bucket_keys]
    mean_row_lengths = total_lengths[bucket_keys].astype(np.int64) // row_counts
    return MapOutput(table_name, bucket_keys, row_counts, values_per_row, mean_row_lengths)


def _group_blocks_by_key(store: Store, map_outputs: Sequence[MapOutput], key_count: int) -> list[ShufflePartition]:
    partitions = [ShufflePartition(store, []) for _ in range(key_count)]
    for output in map_outputs:
        buckets = np.column_stack([output.bucket_keys, output.row_counts, output.mean_row_lengths]).tolist()
        for bucket_index, (key, row_count, mean_row_length) in enumerate(buckets):
            partitions[key].blocks.append(ShuffleBlock(output.table_name, bucket_index, 0, row_count, mean_row_length))
    return partitions


def _regroup_rows(task: tuple[str, ShufflePartition]) -> MapOutput:
    """Run the second hop for part of a range of partitions."""
    table_name, partition = task
    columns = partition.gather_columns()
    return _write_map_output(partition.store, table_name, columns.pop(_PARTITION_ID_COLUMN), columns)


@dataclass(frozen=True)
class Shuffle:
    """One all-to-all exchange of rows. `name` prefixes its tables in `store`."""

    store: Store
    name: str
    partition_count: int
    rows_per_hop: int  # the limit for one regroup task, in rows of the greatest width
    typical_row_length: float = math.inf  # a longer row counts as several

    @property
    def _partitions_per_bucket(self) -> int:
        return math.isqrt(self.partition_count) + 1 if self.partition_count > self.store.max_buckets else 1

    def send_rows(
        self, sender_id: object, partition_ids: Array, columns: Columns, row_lengths: Array | None = None
    ) -> MapOutput:
        """Write each row for its partition. `row_lengths` is in the unit of `typical_row_length`."""
        keys = partition_ids
        if self._partitions_per_bucket > 1:
            columns = columns | {_PARTITION_ID_COLUMN: partition_ids}
            keys = partition_ids // self._partitions_per_bucket
        return _write_map_output(self.store, f"{self.name}-from-{sender_id}", keys, columns, row_lengths)

    def collect_partitions(self, executor: Executor, map_outputs: Sequence[MapOutput]) -> list[ShufflePartition]:
        """Return all `partition_count` partitions, after running the second hop if there is one."""
        if self._partitions_per_bucket > 1:
            # Senders' matrices may differ in width, and those of different widths cannot be concatenated.
            widths = sorted({output.values_per_row for output in map_outputs})
            parts = []
            for width in widths:
                outputs = [output for output in map_outputs if output.values_per_row == width]
                for partition in _group_blocks_by_key(self.store, outputs, self.partition_count):
                    parts += partition.split(self.rows_per_hop * widths[-1] // width, self.typical_row_length)
            tasks = [(f"{self.name}-hop-{index}", part) for index, part in enumerate(parts)]
            map_outputs = executor.map("regroup", _regroup_rows, tasks)
        return _group_blocks_by_key(self.store, map_outputs, self.partition_count)

    def clear(self) -> None:
        """Delete all tables of this shuffle."""
        self.store.remove(f"{self.name}-")
