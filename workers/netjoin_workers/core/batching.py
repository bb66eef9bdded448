"""Split work into batches of bounded size."""

from itertools import pairwise

import numpy as np

from netjoin_workers.jit import Array

PAIRS_PER_BATCH = 1 << 16  # with their distances, they stay in the CPU cache


def split_range(count: int, max_size: int) -> list[slice]:
    """Return slices of range(count) with `max_size` items each, but at least one. The last may be shorter."""
    size = max(max_size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def split_array(items: Array, max_size: int) -> list[Array]:
    return [items[batch] for batch in split_range(len(items), max_size)]


def split_by_weight(weights: Array, max_weight: int) -> list[slice]:
    """Return consecutive slices that each weigh at most `max_weight`, not counting their first item."""
    starts = np.flatnonzero(np.diff(np.cumsum(weights) // max_weight, prepend=-1))
    return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(weights)])]
