"""The mutable part of a shard: what a worker derives from it, and keeps for as long as the shard stays loaded."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from netjoin_workers.geometry.bounds import Regions
from netjoin_workers.jit import Array


def count_bytes(value: Any) -> int:
    """Return the sum of `nbytes` over `value` and any tuples nested in it."""
    return sum(map(count_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


class CellCentroids(NamedTuple):
    """Enough of a shard to rank its cells without loading it. A query's cost is `costs` - centres @ query."""

    centres: Array  # float32 (cell_count, coarse_dimensions)
    costs: Array  # float32 (cell_count,)


class ShardCache:
    """Shared by threads. `Shard` fills the public fields on first use; two threads may compute the same value."""

    def __init__(self) -> None:
        self.coordinates_and_errors: tuple[Array, Array] | None = None
        self.sample_coordinates: Array | None = None
        self.effective_width: int | None = None
        self.cell_starts: Array | None = None
        self.centroids: CellCentroids | None = None
        self.cell_regions: Regions | None = None
        self._indexes: dict[Hashable, Any] = {}
        self._codes: dict[Hashable, object] = {}  # oldest first
        self._lock = threading.RLock()

    def has_index(self, key: Hashable) -> bool:
        return key in self._indexes

    def get_or_build_index[Index](self, key: Hashable, build: Callable[[], Index]) -> Index:
        """Return the value of `build`, which runs once for each `key`. `count_bytes` must be able to size it."""
        if key not in self._indexes:
            with self._lock:
                if key not in self._indexes:
                    self._indexes[key] = build()
        index: Index = self._indexes[key]
        return index

    def get_codes[Codes](self, key: Hashable, codes_type: type[Codes]) -> Codes | None:
        codes = self._codes.get(key)
        return codes if isinstance(codes, codes_type) else None

    def add_codes(self, key: Hashable, codes: object, max_bytes: int) -> None:
        """Cache a back end's codes, and evict the oldest until all codes together take at most `max_bytes`."""
        with self._lock:
            self._codes[key] = codes
            while count_bytes(tuple(self._codes.values())) > max_bytes:
                del self._codes[next(iter(self._codes))]

    def count_index_bytes(self) -> int:
        """Return the bytes of the methods' indexes and the back end's codes."""
        return count_bytes(tuple(self._indexes.values())) + count_bytes(tuple(self._codes.values()))

    def count_bytes(self) -> int:
        """Return the bytes of everything but the coordinates, which the shard counts even before they exist."""
        return self.count_index_bytes() + count_bytes((self.sample_coordinates, self.centroids, self.cell_regions))
