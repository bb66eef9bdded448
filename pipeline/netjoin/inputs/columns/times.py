"""Timestamps, dates, times of day and durations."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.inputs.columns.numeric import view_as_numpy

NANOSECONDS_PER_SECOND = 10**9
_SECONDS_PER_DAY = 86_400
_UNIT_NANOSECONDS = {"s": NANOSECONDS_PER_SECOND, "ms": 10**6, "us": 10**3, "ns": 1}


def classify_time_type(arrow_type: pa.DataType) -> str | None:
    """Return the column type of a temporal type, or None for any other. Only times of one column type compare."""
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz:
        return "times with a zone"
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return "dates or times without a zone"
    if pa.types.is_time(arrow_type):
        return "times of day"
    return "durations" if pa.types.is_duration(arrow_type) else None


def get_tick_nanoseconds(arrow_type: pa.DataType) -> int:
    """Return the length of one unit of a temporal type."""
    if pa.types.is_date32(arrow_type):
        return _SECONDS_PER_DAY * NANOSECONDS_PER_SECOND
    return _UNIT_NANOSECONDS["ms" if pa.types.is_date64(arrow_type) else arrow_type.unit]


def decode_times(column: pa.Array) -> NDArray[Any]:
    """Return a float64 `(row_count, 2)` matrix of integer seconds and fractions of a second.

    A single float64 would round current timestamps to a quarter of a microsecond.
    """
    ticks = view_as_numpy(column).astype(np.int64)
    tick_ns = get_tick_nanoseconds(column.type)
    seconds_per_tick = max(tick_ns // NANOSECONDS_PER_SECOND, 1)
    ticks_per_second = max(NANOSECONDS_PER_SECOND // tick_ns, 1)
    seconds, remainder = np.divmod(ticks * seconds_per_tick, ticks_per_second)
    return np.stack([seconds, remainder * tick_ns / NANOSECONDS_PER_SECOND], axis=1, dtype=np.float64)
