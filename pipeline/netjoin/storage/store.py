"""The store: named tables of indexed buckets, written once by one task and read by any."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin_workers.core.ragged import Ragged

Columns = dict[str, Any]  # NumPy arrays of one or two dimensions, `Ragged` rows and Arrow arrays, all of one length


class RowSelection(NamedTuple):
    """A lazy selection of rows, so that a receiver can copy them directly into its own array."""

    columns: Columns
    indices: Array | slice

    def __len__(self) -> int:
        return self.indices.stop - self.indices.start if isinstance(self.indices, slice) else len(self.indices)

    def slice_rows(self, start: int, stop: int) -> RowSelection:
        if isinstance(self.indices, slice):
            return RowSelection(self.columns, slice(self.indices.start + start, self.indices.start + stop))
        return RowSelection(self.columns, self.indices[start:stop])

    def take_column(self, name: str) -> Any:
        column = self.columns[name]
        if isinstance(self.indices, slice) or isinstance(column, Ragged):
            return column[self.indices]
        if isinstance(column, np.ndarray):
            return column.take(self.indices, axis=0)
        return column.take(to_arrow(self.indices))

    def gather_columns(self) -> Columns:
        return {name: self.take_column(name) for name in self.columns}


def select_all_rows(columns: Columns) -> RowSelection:
    return RowSelection(columns, slice(0, len(next(iter(columns.values())))))


class Store(ABC):
    """Writing a name twice is safe: tasks are deterministic, and each write is atomic."""

    max_buckets: ClassVar[int]  # in one table of a shuffle; with more partitions, rows take two hops

    @abstractmethod
    def write_buckets(self, name: str, buckets: Iterable[RowSelection]) -> None: ...

    @abstractmethod
    def read_bucket(self, name: str, index: int, column_names: list[str] | None = None) -> RowSelection: ...

    @abstractmethod
    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        """Write small arrays of any shapes, such as summaries."""

    @abstractmethod
    def read_arrays(self, name: str) -> dict[str, Array]: ...

    @abstractmethod
    def remove(self, prefix: str) -> None:
        """Delete every table and set of arrays whose name starts with `prefix`."""

    @abstractmethod
    def get_or_load[Value](
        self, name: str, load: Callable[[], Value], get_size: Callable[[Value], int] | None = None
    ) -> Value:
        """Return the result of `load`, cached in this process. With `get_size` it may be evicted; else it is pinned."""

    @abstractmethod
    def clear_cache(self) -> None:
        """Empty this process's cache."""

    def write(self, name: str, columns: Columns) -> None:
        """Write a table with one bucket."""
        self.write_buckets(name, [select_all_rows(columns)])

    def read(self, name: str, column_names: list[str] | None = None) -> Columns:
        """Read a table with one bucket."""
        return self.read_bucket(name, 0, column_names).gather_columns()
