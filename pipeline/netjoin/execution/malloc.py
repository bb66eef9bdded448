"""glibc tuning. With the trim threshold of Dask's workers, each NumPy temporary is a new mmap, which is slow."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from netjoin.execution.shared_context import SharedContext

# Parameter numbers of mallopt, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_DASK_TRIM_BYTES = 1 << 16
_DEFAULT_MMAP_BYTES = 1 << 17  # glibc's initial value
_MAX_MMAP_BYTES = 1 << 25  # the limit of glibc's dynamic threshold, at which it trims at twice this value


@SharedContext
@contextmanager
def raise_malloc_thresholds() -> Iterator[None]:
    """Raise the thresholds within the context if they are Dask's. Thresholds that the user set are left unchanged."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("MALLOC_") and "THRESH" in name}
    has_dask_threshold = sys.platform == "linux" and settings == {"MALLOC_TRIM_THRESHOLD_": str(_DASK_TRIM_BYTES)}
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if has_dask_threshold else None

    def set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
        if mallopt is not None:
            mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
            mallopt(_M_TRIM_THRESHOLD, trim_bytes)

    set_thresholds(_MAX_MMAP_BYTES, 2 * _MAX_MMAP_BYTES)
    try:
        yield
    finally:
        set_thresholds(_DEFAULT_MMAP_BYTES, _DASK_TRIM_BYTES)
