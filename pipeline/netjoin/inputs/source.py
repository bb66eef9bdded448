"""The interface between inputs and stages: a `Source` splits into pieces, and a `Piece` yields batches."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array
from netjoin.common.row_bytes import compute_row_bytes, split_by_bytes
from netjoin.errors import InputError, format_names
from netjoin.inputs.columns.lists import RowErrors
from netjoin.inputs.columns.text import clear_rows
from netjoin.inputs.columns.vectors import VectorSchema
from netjoin.inputs.files.file import File
from netjoin.inputs.names import match_name
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.base import Space, Values
from netjoin_workers.spaces.split_floats import SPLIT, may_need_split
from netjoin_workers.spaces.time import Time

type DecodedRows = tuple[Values, RowErrors, pa.Table]
"""Any number of consecutive rows: their vectors, their validation errors and their carried columns."""

DEFAULT_BATCH_BYTES = 1 << 23
# Ragged batches may always have this many items, so that an underestimated row length does not make them tiny.
_MIN_ITEM_LIMIT = 1 << 18
_ORDERING_OPTIONS = "where", "filters", "keep"


class Batch(NamedTuple):
    """Consecutive rows of an input."""

    first_row: int
    values: Values
    """A C-contiguous matrix, which may be read-only, or ragged rows."""
    carried: pa.Table
    rejected: list[tuple[int, str]]
    """The index in the batch and the error message of each invalid row. Its values are zeros, or empty."""


@dataclass(frozen=True)
class Piece(ABC):
    """A range of rows that one task reads."""

    first_row: int
    row_count: int
    vectors: VectorSchema
    max_bytes: int = field(default=DEFAULT_BATCH_BYTES, kw_only=True)
    """The limit on the decoded carried columns of one batch. A larger row forms a batch by itself."""

    @abstractmethod
    def decode_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[DecodedRows]:
        """Yield the rows in order, split as suits the format. `max_rows` is the size of the batches they will fill."""

    def list_parquet_runs(self, columns: Sequence[str]) -> list[tuple[File, list[int], list[str]]]:
        """Return each Parquet file of the piece, with its row groups and the stored names of `columns`."""
        return []

    def compute_max_items(self, row_count: int) -> int:
        """Return the limit on the items in a batch of `row_count` ragged rows: twice the typical number."""
        return max(2 * row_count * (self.vectors.dimensions or 1), _MIN_ITEM_LIMIT)

    @property
    def vector_columns(self) -> tuple[str, ...]:
        """The `on` columns, unless their rows vary in length."""
        return () if self.vectors.is_ragged else self.vectors.on

    def split_batches(self, batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[pa.RecordBatch]:
        """Slice stored batches to a size that is safe to decode. Ragged rows expand to many times their bytes."""
        for batch in batches:
            carried_columns = [batch[name] for name in batch.schema.names if name not in self.vectors.on]
            weights = _compute_variable_row_bytes(carried_columns, len(batch))
            if self.vectors.is_ragged:
                ragged_bytes = compute_row_bytes([batch[self.vectors.on[0]]], len(batch))
                ragged_weights = (ragged_bytes * (self.max_bytes / self.compute_max_items(max_rows))).astype(np.int64)
                weights = ragged_weights if weights is None else np.maximum(weights, ragged_weights)
            if weights is None:
                yield batch
            else:
                yield from (batch[row_slice] for row_slice in split_by_bytes(weights, self.max_bytes))

    def read_batches(self, carried: Sequence[str], max_rows: int) -> Iterator[Batch]:
        """Yield batches of `max_rows` rows. The last is shorter, as are those with long ragged or carried values."""
        buffer = _RowBuffer(self.decode_batches(carried, max_rows))
        start = 0
        while start < self.row_count:
            value_parts, tables = buffer.pop_rows(
                min(max_rows, self.row_count - start), self.max_bytes, self.compute_max_items(max_rows)
            )
            row_count = sum(map(len, value_parts))
            rejected = [(row - start, message) for row, message in buffer.pop_errors(start + row_count)]
            yield Batch(
                self.first_row + start,
                self._concatenate_values(value_parts, [row for row, _ in rejected]),
                pa.concat_tables(tables) if carried else _create_table_without_columns(row_count),
                rejected,
            )
            start += row_count
        buffer.exhaust_reader()

    def _concatenate_values(self, parts: list[Values], invalid_rows: list[int]) -> Values:
        """Concatenate `parts` and clear the invalid rows. Empties the list, so that its arrays can be freed."""
        if self.vectors.is_ragged:
            rows = parts[0] if len(parts) == 1 and not invalid_rows else Ragged.concatenate(parts)
            parts.clear()
            return clear_rows(rows, invalid_rows) if invalid_rows else rows
        if len(parts) == 1 and not invalid_rows:
            return np.require(parts.pop(), self.vectors.dtype, ["C", "A"])
        matrix = np.empty((sum(map(len, parts)), parts[0].shape[1]), self.vectors.dtype)
        np.concatenate(parts, out=matrix, casting="unsafe")
        parts.clear()
        matrix[invalid_rows] = 0
        return matrix


class _RowBuffer:
    """Holds the rows that a format's reader has decoded, and that no batch has consumed yet."""

    def __init__(self, reader: Iterator[DecodedRows]) -> None:
        self._reader = reader
        self._values: Values = np.empty((0, 0))
        self._table: pa.Table = None
        self._row_bytes: Array | None = None  # of `_table`, if its rows vary in size
        self._errors: deque[tuple[int, str]] = deque()
        self._decoded_row_count = 0

    def pop_rows(self, max_rows: int, max_bytes: int, max_items: int) -> tuple[list[Values], list[pa.Table]]:
        """Remove as many rows as the limits allow, and at least one. Return their values and carried columns."""
        value_parts: list[Values] = []
        tables = []
        is_full = False
        while max_rows and not is_full:
            self._refill_if_empty()
            available_count = min(len(self._values), max_rows)
            count = self._count_fitting_rows(available_count, max_bytes, max_items)
            is_full = count < available_count
            if not value_parts:
                count = max(count, 1)
            max_rows -= count
            if self._row_bytes is not None:
                max_bytes -= int(self._row_bytes[:count].sum())
                self._row_bytes = self._row_bytes[count:]
            if isinstance(self._values, Ragged):
                max_items -= int(self._values.starts[count])
            value_parts.append(self._values[:count])
            tables.append(self._table.slice(0, count))
            self._values = self._values[count:]
            self._table = self._table.slice(count)
        return value_parts, tables

    def pop_errors(self, stop: int) -> Iterator[tuple[int, str]]:
        """Remove and yield the errors of the rows before `stop`, counting from the start of the piece."""
        while self._errors and self._errors[0][0] < stop:
            yield self._errors.popleft()

    def exhaust_reader(self) -> None:
        """Resume the reader after its last batch, so that it runs its final checks."""
        next(self._reader, None)

    def _refill_if_empty(self) -> None:
        while not len(self._values):
            self._values, errors, self._table = next(self._reader)
            self._errors += sorted((self._decoded_row_count + row, message) for row, message in errors.items())
            self._row_bytes = _compute_variable_row_bytes(self._table.columns, len(self._values))
            self._decoded_row_count += len(self._values)

    def _count_fitting_rows(self, count: int, max_bytes: int, max_items: int) -> int:
        if self._row_bytes is not None:
            count = int(np.searchsorted(np.cumsum(self._row_bytes[:count]), max_bytes, "right"))
        if isinstance(self._values, Ragged):
            count = min(count, int(np.searchsorted(self._values.starts[1:], max_items, "right")))
        return count


@dataclass(frozen=True)
class Source:
    """One side of a join."""

    vectors: VectorSchema
    row_count: int
    split_into_pieces: Callable[[int], list[Piece]] = field(repr=False)
    """Splits the input into consecutive pieces of about the given number of rows."""
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """The columns that can be carried into the output."""
    uncarriable: dict[str, str] = field(default_factory=dict)
    """The other columns, each with the reason."""
    always_carried: list[str] = field(default_factory=list)
    """The columns that identify a row: `id`, and a pandas index."""
    paths: list[str] = field(default_factory=list)
    """The files and directories that the user named, with globs expanded."""
    stamp: list[list[str | int | None]] | None = None
    """The path, size and modification time of each file. None for an input without files."""
    in_memory: bool = True
    """Whether the calling process must read the pieces, because they contain their rows or refer to CSV files."""
    implied_space: Space | None = None
    """The space, if the input determines it, as shapes and indexes do."""
    partition_keys: dict[str, list[str]] = field(default_factory=dict)
    """The distinct values of each column that exists only as a Hive partition key."""
    ignores_case: bool = False
    """Whether options match column names case-insensitively."""
    unordered_columns: dict[str, str] = field(default_factory=dict)
    """The text columns that contain ambiguous numbers or dates, each with the reason."""
    locations: list[str] = field(default_factory=list)
    """The same as `paths`, but with globs unexpanded."""
    has_int96_columns: bool = False

    @property
    def space(self) -> Space | None:
        return Time() if self.type_family == "time" else self.implied_space

    @property
    def side(self) -> str:
        return self.vectors.side

    @property
    def on(self) -> list[str]:
        return list(self.vectors.on)

    @property
    def type_family(self) -> str:
        return self.vectors.type_family

    @property
    def dimensions(self) -> int | None:
        return self.vectors.dimensions

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of every batch: the narrowest that represents all the stored types."""
        return self.vectors.dtype

    @property
    def itemsize(self) -> int:
        """Bytes per value in memory. 64-bit integers take two float64 values if any of them exceeds 2^53."""
        return SPLIT.itemsize if may_need_split(self.dtype) and not self.vectors.is_ragged else self.dtype.itemsize

    @property
    def column_names(self) -> list[str]:
        """All columns, including those that cannot be carried."""
        return [*self.schema.names, *self.uncarriable]

    def resolve_name(self, name: str) -> str:
        """Return the input's spelling of a column name."""
        return match_name(name, self.column_names) if self.ignores_case else name

    def get_field(self, name: str) -> pa.Field:
        return self.schema.field(self.resolve_name(name)).with_name(name)

    def get_column_type(self, name: str, option: str, side: str) -> pa.DataType:
        """Return the type of a column that `option` names, or raise InputError if the option cannot use it.

        `side` is for the message: in a self-join, one source is both sides.
        """
        unusable = self.uncarriable | (self.unordered_columns if option in _ORDERING_OPTIONS else {})
        resolved_name = self.resolve_name(name)
        if resolved_name in unusable:
            raise InputError(f"`{option}` cannot use column {name!r} of the {side} input: {unusable[resolved_name]}.")
        if resolved_name not in self.schema.names:
            raise InputError(f"The {side} input has no column {name!r}. `{option}` can name: {format_columns(self)}.")
        return self.get_field(name).type


class Openable(ABC):
    """An input, such as an index or shapes, that creates its own source."""

    @abstractmethod
    def open_source(self, side: str, on: list[str] | None) -> Source: ...


def format_columns(*sources: Source) -> str:
    """List the usable columns for an error message, and the first unusable one, which may be the intended one."""
    names = format_names(dict.fromkeys(name for source in sources for name in source.schema.names)) or "(none)"
    for source in sources:
        for name, reason in source.uncarriable.items():
            return f"{names}. It cannot name {format_names([name])}: {reason}"
    return names


def split_rows(row_count: int, piece_rows: int) -> list[tuple[int, int]]:
    """Return the first row and the row count of consecutive pieces of at most `piece_rows` rows."""
    return [(start, min(piece_rows, row_count - start)) for start in range(0, row_count, piece_rows)]


def _compute_variable_row_bytes(columns: list[pa.Array], row_count: int) -> Array | None:
    """Return the size of each row, or None if all columns are primitive, so that a row limit bounds their size."""
    if all(pa.types.is_primitive(column.type) for column in columns):
        return None
    return compute_row_bytes(columns, row_count)


def _create_table_without_columns(row_count: int) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(row_count)], names=[""]).select([])
