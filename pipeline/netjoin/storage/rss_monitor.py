"""Return freed memory to the operating system before it counts against `memory_limit`."""

import ctypes
import sys
import time

import psutil
import pyarrow as pa

# glibc keeps what each thread frees, so the peaks of successive stages would add up. Other allocators release it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_POLL_INTERVAL_SECONDS = 0.01
# If a release leaves RSS near the limit, the next waits for this fraction of the allowed growth, to avoid thrashing.
_HYSTERESIS_FRACTION = 1 / 16


def _release_memory() -> None:
    pa.default_memory_pool().release_unused()
    if _malloc_trim is not None:
        _malloc_trim(0)


class RssMonitor:
    """Releases freed memory only near the limit, because allocating it again is slow."""

    def __init__(self, max_growth_bytes: float) -> None:
        self._process = psutil.Process()
        self._hysteresis_bytes = _HYSTERESIS_FRACTION * max_growth_bytes
        self._last_poll_time = 0.0
        if max_growth_bytes:
            _release_memory()  # otherwise what an earlier pass or job freed would raise the limit
        self._max_rss = self._process.memory_info().rss + max_growth_bytes
        self._release_threshold = self._max_rss

    def release_memory_if_needed(self) -> None:
        if not self._hysteresis_bytes or time.monotonic() < self._last_poll_time + _POLL_INTERVAL_SECONDS:
            return
        self._last_poll_time = time.monotonic()
        if self._process.memory_info().rss > self._release_threshold:
            _release_memory()
            self._release_threshold = max(self._max_rss, self._process.memory_info().rss + self._hysteresis_bytes)
