"""Dictionary encoding of more distinct values than one task can hold. Each task encodes one range of the values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow, to_numpy
from netjoin.common.row_bytes import compute_row_bytes
from netjoin.execution import Executor
from netjoin.request.predicates import encode_dictionary_keys
from netjoin.storage import MapOutput, Shuffle, ShufflePartition, Store

VALUE_COLUMN = "word"
"""The column of a dictionary's table. An index stores this name."""

_SAMPLES_PER_RANGE = 32
_VALUE_OVERHEAD_BYTES = 24  # a value's table index, slot and code
_RANK_BITS = 40  # of a provisional code. The bits above are 0 for a known value, or else its range's index plus 1
_KNOWN_TABLE = -1  # the table index of a value that has a code already


class ValueTable(NamedTuple):
    """A table in the store with one column of distinct values."""

    name: str
    first_code: int | None = None  # of known values, which keep their consecutive codes

    def save(self, store: Store, values: pa.ChunkedArray) -> None:
        store.write(self.name, {VALUE_COLUMN: values})

    def load(self, store: Store) -> pa.ChunkedArray:
        return store.read(self.name)[VALUE_COLUMN]


class TableCodes(NamedTuple):
    """The code of each value of one table."""

    partition: ShufflePartition
    first_codes: Array  # 0, then the first code of each range's new values

    def load(self) -> Array:
        columns = self.partition.gather_columns()
        range_indices, ranks = np.divmod(columns["code"][np.argsort(columns["slot"])], 1 << _RANK_BITS)
        return np.asarray(self.first_codes[range_indices] + ranks)


class DistributedEncoding(NamedTuple):
    codes: list[TableCodes]  # for each table of values that were not known
    new_values: list[ValueTable]  # in the order of their codes, if `saves_new_values`


class _EncodingContext(NamedTuple):
    store: Store
    label: str
    requests: Shuffle  # values, by range
    replies: Shuffle  # codes, by table
    saves_new_values: bool


def estimate_encoding_bytes(values: pa.ChunkedArray) -> int:
    return int(values.nbytes + _VALUE_OVERHEAD_BYTES * len(values))


def _compute_value_bytes(values: pa.ChunkedArray) -> Array:
    return compute_row_bytes([values], len(values)) + _VALUE_OVERHEAD_BYTES


def _sample_values(task: tuple[Store, int, ValueTable, float]) -> pa.Table:
    """Draw each value with a probability proportional to its size, and weight it by the samples that it stands for."""
    store, table_index, table, bytes_per_sample = task
    values, rng = table.load(store), np.random.default_rng(table_index)
    value_bytes = _compute_value_bytes(values)
    indices = np.flatnonzero(rng.random(len(values)) * bytes_per_sample < value_bytes)
    weights = np.maximum(value_bytes[indices] / bytes_per_sample, 1)
    return pa.Table.from_arrays([values.take(to_arrow(indices)), to_arrow(weights)], ["value", "weight"])


def _choose_boundaries(samples: list[pa.Table]) -> pa.ChunkedArray:
    sample = pa.concat_tables(samples).sort_by("value")
    range_indices = np.cumsum(to_numpy(sample["weight"], np.float64)) // _SAMPLES_PER_RANGE
    return sample["value"].take(to_arrow(np.flatnonzero(np.diff(range_indices, prepend=-1))))


def _send_values(task: tuple[_EncodingContext, int, ValueTable]) -> MapOutput:
    context, table_index, table = task
    boundaries, values = ValueTable(f"{context.label}-boundaries").load(context.store), table.load(context.store)
    ranks = encode_dictionary_keys(pa.chunked_array([*boundaries.chunks, *values.chunks], values.type), ordered=True)
    columns = {
        "value": values,
        "table": np.full(len(values), table_index if table.first_code is None else _KNOWN_TABLE),
        "slot": np.arange(len(values)) + (table.first_code or 0),
    }
    range_indices = np.searchsorted(ranks[: len(boundaries)], ranks[len(boundaries) :])
    return context.requests.send_rows(table_index, range_indices, columns, _compute_value_bytes(values))


def _get_new_value_table(label: str, range_index: int) -> ValueTable:
    return ValueTable(f"{label}-new-{range_index}")


def _encode_range(task: tuple[_EncodingContext, int, ShufflePartition]) -> tuple[MapOutput, int]:
    """Send the provisional codes of one range, and count its distinct values that were not known."""
    context, range_index, partition = task
    columns = partition.gather_columns()
    ranks = encode_dictionary_keys(columns["value"], ordered=True) - 1
    is_known = columns["table"] == _KNOWN_TABLE
    codes, value_indices = np.full((2, ranks.max() + 1), -1)
    codes[ranks[is_known]] = columns["slot"][is_known]
    value_indices[ranks] = np.arange(len(ranks))
    new_ranks = np.flatnonzero(codes < 0)
    codes[new_ranks] = np.arange(len(new_ranks)) + ((range_index + 1) << _RANK_BITS)
    if context.saves_new_values and len(new_ranks):
        new_values = columns["value"].take(to_arrow(value_indices[new_ranks]))
        _get_new_value_table(context.label, range_index).save(context.store, new_values)
    replies = {"slot": columns["slot"][~is_known], "code": codes[ranks[~is_known]]}
    return context.replies.send_rows(range_index, columns["table"][~is_known], replies), len(new_ranks)


def encode_in_ranges(
    executor: Executor,
    store: Store,
    label: str,
    tables: list[ValueTable],
    max_bytes: float,
    known_tables: Sequence[ValueTable] = (),
    known_count: int = 0,
    saves_new_values: bool = False,
) -> DistributedEncoding:
    """Give the new values consecutive codes from `known_count`, in sorted order. Stored names begin with `label`."""
    indexed_tables = list(enumerate([*tables, *known_tables]))
    sample_tasks = [(store, index, table, max_bytes / _SAMPLES_PER_RANGE) for index, table in indexed_tables]
    boundaries = _choose_boundaries(executor.map("sample values", _sample_values, sample_tasks))
    ValueTable(f"{label}-boundaries").save(store, boundaries)
    max_values = max(int(max_bytes / _VALUE_OVERHEAD_BYTES), 1)
    requests = Shuffle(store, f"{label}-values", len(boundaries) + 1, max_values, _VALUE_OVERHEAD_BYTES)
    replies = Shuffle(store, f"{label}-codes", len(tables), max_values)
    context = _EncodingContext(store, label, requests, replies, saves_new_values)
    value_outputs = executor.map("send values", _send_values, [(context, *pair) for pair in indexed_tables])
    ranges = [partition for partition in requests.collect_partitions(executor, value_outputs) if partition.row_count]
    range_tasks = [(context, index, partition) for index, partition in enumerate(ranges)]
    code_outputs, new_counts = zip(*executor.map("encode values", _encode_range, range_tasks), strict=True)
    requests.clear()
    first_codes = np.append(0, np.cumsum([known_count, *new_counts]))
    return DistributedEncoding(
        [TableCodes(partition, first_codes) for partition in replies.collect_partitions(executor, code_outputs)],
        [_get_new_value_table(label, index) for index, count in enumerate(new_counts) if count and saves_new_values],
    )
