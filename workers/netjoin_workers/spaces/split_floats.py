"""Numbers that float64 cannot hold, as complex128: the real part is the nearest float64, the imaginary part the rest.

Casting a narrower type to complex128 is exact, so chunks and shards mix split and ordinary values like any two dtypes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from netjoin_workers.jit import Array

SPLIT = np.dtype(np.complex128)
MAX_EXACT_INTEGER = 2**53


def may_need_split(dtype: np.dtype[Any]) -> bool:
    return dtype == SPLIT or (dtype.kind in "iu" and dtype.itemsize == 8)


def get_common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """Like `np.result_type`, but without its lossy promotion of 64-bit integers to float64."""
    common = np.result_type(*(distinct := set(dtypes)))
    return SPLIT if common.kind == "f" and any(map(may_need_split, distinct)) else common


def split_large_integers(values: Array) -> Array:
    """Return `values` as SPLIT if they include an integer beyond 2^53, and otherwise unchanged."""
    if values.dtype == SPLIT or not may_need_split(values.dtype):
        return values
    if max(int(values.max(initial=0)), -int(values.min(initial=0))) <= MAX_EXACT_INTEGER:
        return values
    split = np.empty(values.shape, SPLIT)
    split.real = values
    low_bits = values & 2047  # the other 53 bits are exact in float64, and so is each step
    split.imag = ((values - low_bits).astype(np.float64) - split.real) + low_bits
    return split


def cast_exactly(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast to a dtype from `get_common_dtype`."""
    return (split_large_integers(values) if dtype == SPLIT else values).astype(dtype, copy=False)
