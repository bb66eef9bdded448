"""The store of a job whose rows fit in memory, but whose match count is not known in advance."""

from collections.abc import Iterable
from typing import override

from netjoin.storage.memory import MemoryStore
from netjoin.storage.store import RowSelection, Store


def _estimate_bytes(rows: RowSelection) -> float:
    return sum(column.nbytes / max(len(column), 1) for column in rows.columns.values()) * len(rows)


class SpillingStore(MemoryStore):
    """Writes new tables to `spill_store` while the tables in memory exceed `budget_bytes`."""

    def __init__(self, spill_store: Store, budget_bytes: float) -> None:
        super().__init__()
        self._spill_store = spill_store
        self._budget_bytes = budget_bytes
        self._bytes_by_table: dict[str, float] = {}
        self._used_bytes = 0.0  # threads may lose an update, which only changes when spilling starts

    @override
    def write_buckets(self, name: str, buckets: Iterable[RowSelection]) -> None:
        if self._used_bytes > self._budget_bytes and name not in self._bytes_by_table:
            self._spill_store.write_buckets(name, buckets)
            return
        buckets = list(buckets)
        super().write_buckets(name, buckets)
        self._bytes_by_table[name] = sum(map(_estimate_bytes, buckets))
        self._used_bytes += self._bytes_by_table[name]

    @override
    def read_bucket(self, name: str, index: int, column_names: list[str] | None = None) -> RowSelection:
        if name in self._bytes_by_table:
            return super().read_bucket(name, index, column_names)
        return self._spill_store.read_bucket(name, index, column_names)

    @override
    def remove(self, prefix: str) -> None:
        super().remove(prefix)
        self._spill_store.remove(prefix)
        self._bytes_by_table = {
            name: size for name, size in self._bytes_by_table.items() if not name.startswith(prefix)
        }
        self._used_bytes = sum(self._bytes_by_table.values())

    @override
    def clear_cache(self) -> None:
        super().clear_cache()
        self._spill_store.clear_cache()
