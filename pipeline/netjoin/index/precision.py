"""Detect indexes in which netjoin 0.3.0 rounded 64-bit integers to float64. The lost bits cannot be recovered."""

import numpy as np

from netjoin.errors import InputError
from netjoin.index_format.catalog import Catalog
from netjoin_workers.spaces.split_floats import MAX_EXACT_INTEGER, SPLIT


def check_index_precision(catalog: Catalog) -> None:
    """Raise InputError if a chunk with live rows may contain rounded integers."""
    if not catalog.is_built_by_0_3_0 or catalog.vectors.dtype not in (np.int64, np.uint64):
        return
    live_chunks = [chunk for segment in catalog.segments for chunk in segment.chunks if chunk.live_row_count > 0]
    if any(chunk.max_norm >= MAX_EXACT_INTEGER and np.dtype(chunk.dtype) != SPLIT for chunk in live_chunks):
        raise InputError(
            "This index was built by netjoin 0.3.0, which rounded its integers beyond 2^53. "
            "Build it again from the original rows, with `overwrite`."
        )
