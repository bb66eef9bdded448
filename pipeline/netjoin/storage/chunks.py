"""Chunks: ranges of input rows, as the read stage stores them.

The column names and table prefixes in this module are part of the index format.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array
from netjoin.common.batching import batch_by_weight
from netjoin.execution import Executor
from netjoin.storage.store import Columns, Store
from netjoin_workers.spaces.base import Vectors
from netjoin_workers.spaces.points import Points

# A gather takes few rows from each chunk, so a task covers enough chunks to repay its overhead, but stays short.
_MIN_CHUNKS_PER_TASK = 8
_MAX_CHUNKS_PER_TASK = 64


def points_to_columns(points: Points) -> Columns:
    """Return the stored columns of `points`, each of which must represent exactly one row."""
    columns = {"values": points.vectors.values, "norms": points.vectors.norms, "rows": points.row_ids}
    if points.keys.shape[1]:
        columns["keys"] = points.keys
    return columns


def columns_to_points(columns: Columns, dtype: Any = None, counts: Array | None = None) -> Points:
    """Invert `points_to_columns`, casting values to `dtype`. `counts` has the number of rows of each point."""
    values = columns["values"] if dtype is None else columns["values"].astype(dtype, copy=False)
    keys = columns.get("keys", np.empty((len(values), 0), np.int64))
    return Points.create(Vectors(values, columns["norms"]), keys, columns["rows"], counts)


class SegmentReader(Protocol):
    """Reads the chunks of one segment of an index."""

    def read_columns(self, cache: Store, name: str) -> Columns: ...

    def read_carried(self, name: str, column_names: list[str]) -> pa.Table: ...


class Chunk(NamedTuple):
    """The metadata of consecutive input rows that are stored together."""

    name: str
    first_row: int
    input_row_count: int
    selected_row_count: int  # input rows that were neither filtered out nor rejected
    row_count: int  # selected rows without a null key, which are the ones that can match
    dtype: Any  # as a NumPy descr
    max_norm: float
    carried_bytes: int  # decoded
    has_encoded_keys: bool = False  # whether a separate table holds the final, dictionary-encoded keys
    is_renumbered: bool = False  # whether a separate table replaces row IDs with ranks in dedup's keep order
    segment_reader: SegmentReader | None = None  # None if the chunk is in the job's store
    item_count: int = 0  # of all rows, if they are ragged
    max_row_bytes: float = math.inf  # of one row's carried values; an index does not record it
    rejected_row_count: int = 0

    def read_carried(self, store: Store, column_names: list[str]) -> pa.Table:
        """Return the carried columns of every input row."""
        if self.segment_reader:
            return self.segment_reader.read_carried(self.name, column_names)
        return pa.table(store.read(f"carried-{self.name}", column_names))

    def read_points(self, store: Store) -> Points:
        """Return the `row_count` rows that can match."""
        if self.segment_reader:
            return columns_to_points(self.segment_reader.read_columns(store, self.name))
        columns = store.read(self.name)
        if self.has_encoded_keys:
            columns |= store.read(f"keys-{self.name}")
        if self.is_renumbered:
            columns |= store.read(f"places-{self.name}")
        return columns_to_points(columns)

    def read_selected_rows(self, store: Store) -> Array:
        """Return the IDs of the selected rows."""
        row_ids = np.arange(self.first_row, self.first_row + self.input_row_count)
        if self.selected_row_count == self.input_row_count:
            return row_ids
        return np.asarray(row_ids[store.read(f"present-{self.name}")["present"]])


def estimate_carried_row_bytes(*sides: Sequence[Chunk]) -> int:
    """Return the mean size of one row's carried columns, summed over `sides`."""
    return sum(
        sum(chunk.carried_bytes for chunk in chunks) // sum(chunk.input_row_count for chunk in chunks)
        for chunks in sides
        if chunks
    )


def find_overlapping_chunks(chunks: Sequence[Chunk], start: int, stop: int) -> list[Chunk]:
    """Return the chunks with an input row in `range(start, stop)`."""
    return [chunk for chunk in chunks if start - chunk.input_row_count < chunk.first_row < stop]


def read_carried(store: Store, chunks: Sequence[Chunk], column_names: list[str]) -> pa.Table:
    """Return the carried columns of every input row of `chunks`."""
    return pa.concat_tables([chunk.read_carried(store, column_names) for chunk in chunks])


def group_rows_by_chunk(chunks: list[Chunk], row_ids: Array) -> Iterator[tuple[Chunk, Array]]:
    """Yield each chunk with the elements of the sorted `row_ids` that it holds."""
    boundaries = np.searchsorted(row_ids, [chunk.first_row for chunk in chunks[1:]])
    return zip(chunks, np.split(row_ids, boundaries), strict=True)


class _GatherTask(NamedTuple):
    store: Store
    selections: list[tuple[Chunk, Array]]
    selects_by_row_id: bool  # otherwise by index among the chunk's points


def _read_selections(task: _GatherTask) -> list[Columns]:
    tables = []
    for chunk, selection in task.selections:
        points = chunk.read_points(task.store)
        indices = np.searchsorted(points.row_ids, selection) if task.selects_by_row_id else selection
        tables.append(points_to_columns(points.take(indices)))
    return tables


def _gather_points(
    executor: Executor, store: Store, selections: Iterable[tuple[Chunk, Array]], selects_by_row_id: bool
) -> Points:
    non_empty = [(chunk, selection) for chunk, selection in selections if len(selection)]
    chunks_per_task = min(max(len(non_empty) / executor.thread_count, _MIN_CHUNKS_PER_TASK), _MAX_CHUNKS_PER_TASK)
    batches = batch_by_weight(non_empty, lambda _: 1, chunks_per_task)
    outcomes = executor.map(
        "sample", _read_selections, [_GatherTask(store, batch, selects_by_row_id) for batch in batches]
    )
    tables = [table for outcome in outcomes for table in outcome]
    return columns_to_points({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})


def gather_rows(executor: Executor, store: Store, chunks: list[Chunk], row_ids: Array) -> Points:
    """Return the points with the sorted `row_ids`."""
    return _gather_points(executor, store, group_rows_by_chunk(chunks, row_ids), selects_by_row_id=True)


def gather_by_index(executor: Executor, store: Store, chunks: list[Chunk], indices: Array) -> Points:
    """Return the points at `indices` of the concatenated chunks, in the order of `indices`."""
    order = np.argsort(indices, kind="stable")
    chunk_starts = np.cumsum([0, *(chunk.row_count for chunk in chunks[:-1])])
    indices_by_chunk = np.split(indices[order], np.searchsorted(indices[order], chunk_starts[1:]))
    selections = (
        (chunk, chunk_indices - start)
        for chunk, start, chunk_indices in zip(chunks, chunk_starts, indices_by_chunk, strict=True)
    )
    return _gather_points(executor, store, selections, selects_by_row_id=False).take(np.argsort(order))
