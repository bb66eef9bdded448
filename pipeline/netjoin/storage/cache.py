"""An LRU cache of loaded values, shared by the tasks of one process and limited in bytes."""

import dataclasses
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

_REMEASURED_COUNT = 4  # the recently used values that are measured again on a hit; measuring all would be slow
# Of the budget. Beyond it, pinned values would leave so little that every shard is reloaded for each use.
_MAX_PINNED_FRACTION = 0.5


def count_bytes(value: Any) -> int:
    """Return the total size of the arrays and tables in `value`, including those in tuples and dataclasses."""
    if dataclasses.is_dataclass(value):
        return count_bytes(tuple(vars(value).values()))
    return sum(map(count_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def get_evictable_bytes(budget_bytes: float, pinned_bytes: float) -> float:
    """Return the part of the budget that remains for evictable values."""
    return budget_bytes - min(pinned_bytes, _MAX_PINNED_FRACTION * budget_bytes)


class Cache:
    """A value with a size function is evictable. Any other is pinned, and also counts against the budget."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget_bytes = budget_bytes
        self._pinned_bytes = 0
        self._evictable_bytes = 0
        self._lock = threading.Lock()
        self._load_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._values: dict[str, Any] = {}
        self._size_functions: dict[str, Callable[[Any], int]] = {}  # least recently used first
        self._measured_bytes: dict[str, int] = {}
        self._thread_state = threading.local()

    def get[Value](self, name: str, load: Callable[[], Value], get_size: Callable[[Value], int] | None) -> Value:
        """Return the value cached as `name`, calling `load` on a miss."""
        with self._lock:
            load_lock = self._load_locks[name]
        with load_lock:  # a second thread waits for the first one's value
            value: Value | None = self._values.get(name)
            is_miss = value is None
            if value is None:
                value = load()
            with self._lock:
                self._values[name] = value
                if self._budget_bytes < math.inf and (is_miss or get_size is not None):
                    self._record_use(name, get_size, is_miss)
                    self._evict_excess()
        return value

    def _record_use(self, name: str, get_size: Callable[[Any], int] | None, is_miss: bool) -> None:
        if get_size is None:
            self._pinned_bytes += count_bytes(self._values[name])
            return
        self._size_functions.pop(name, None)
        self._size_functions[name] = get_size
        recent_names = islice(reversed(self._size_functions), None if is_miss else _REMEASURED_COUNT)
        # Other threads may have displaced this thread's previous value from the most recent ones.
        previous_name = getattr(self._thread_state, "name", name)
        self._thread_state.name = name
        self._update_sizes({*recent_names, previous_name})

    def _update_sizes(self, names: Iterable[str]) -> None:
        """Measure values again: a shard grows while it is used, as its codes are computed."""
        for name in filter(self._size_functions.__contains__, names):
            byte_count = self._size_functions[name](self._values[name])
            self._evictable_bytes += byte_count - self._measured_bytes.get(name, 0)
            self._measured_bytes[name] = byte_count

    def _evict_excess(self) -> None:
        while self._evictable_bytes > get_evictable_bytes(self._budget_bytes, self._pinned_bytes):
            oldest_name = next(iter(self._size_functions))
            self._evictable_bytes -= self._measured_bytes.pop(oldest_name)
            del self._values[oldest_name], self._size_functions[oldest_name]
