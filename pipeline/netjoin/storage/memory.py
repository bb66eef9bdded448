"""The store of a job that fits in one process."""

from collections.abc import Callable, Iterable
from typing import Any

from netjoin.common.arrow_arrays import Array
from netjoin.storage.cache import Cache
from netjoin.storage.store import RowSelection, Store


class MemoryStore(Store):
    """Holds references to the written columns, without copying them."""

    max_buckets = 1000  # each bucket of each sender is a Python object

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self._cache = Cache(float("inf"))

    def write_buckets(self, name: str, buckets: Iterable[RowSelection]) -> None:
        self._entries[name] = list(buckets)

    def read_bucket(self, name: str, index: int, column_names: list[str] | None = None) -> RowSelection:
        rows: RowSelection = self._entries[name][index]
        if column_names is None:
            return rows
        return RowSelection({column_name: rows.columns[column_name] for column_name in column_names}, rows.indices)

    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        self._entries[name] = arrays

    def read_arrays(self, name: str) -> dict[str, Array]:
        return dict(self._entries[name])

    def remove(self, prefix: str) -> None:
        for name in [name for name in self._entries if name.startswith(prefix)]:
            del self._entries[name]

    def get_or_load[Value](
        self, name: str, load: Callable[[], Value], get_size: Callable[[Value], int] | None = None
    ) -> Value:
        return self._cache.get(name, load, get_size)

    def clear_cache(self) -> None:
        self._cache = Cache(float("inf"))
