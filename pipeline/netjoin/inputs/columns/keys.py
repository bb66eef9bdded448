"""Convert key columns to a common type whose equality and order are those of the original values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import to_arrow
from netjoin.errors import InputError
from netjoin.inputs.columns.numeric import is_binary, is_number, is_text, unwrap_array, unwrap_type, view_as_numpy
from netjoin.inputs.columns.periods import get_frequency
from netjoin.inputs.columns.times import classify_time_type, get_tick_nanoseconds

# No numeric type represents every int64 and every float64. These bytes do, and sort as the numbers.
_WIDE_NUMBER = pa.binary(16)
# The finer of two time units cannot represent the range of the coarser one.
_NANOSECONDS = pa.decimal128(38, 0)
_MAX_INTEGER_DIGITS = 20  # of a uint64
_MAX_DECIMAL128_DIGITS = 38
_MAX_DECIMAL256_DIGITS = 76


def format_comparison_error(option: str, names: Sequence[str], arrow_types: Sequence[pa.DataType]) -> str:
    """Return the start of the error message for a left and a right column that cannot be compared."""
    return (
        f"`{option}` cannot compare the left column {names[0]!r} ({arrow_types[0]}) "
        f"with the right column {names[1]!r} ({arrow_types[1]})"
    )


def find_common_type(first: pa.DataType, second: pa.DataType, error_prefix: str) -> pa.DataType:
    """Return a type to which `convert_to_key` converts both types losslessly, or raise InputError."""
    if len({get_frequency(arrow_type) for arrow_type in (first, second) if not pa.types.is_null(arrow_type)}) > 1:
        raise InputError(
            f"{error_prefix}: pandas periods compare only with periods of the same frequency. "
            "Convert them to timestamps with `.dt.to_timestamp()`."
        )
    non_null_types = [arrow_type for arrow_type in map(unwrap_type, (first, second)) if arrow_type != pa.null()]
    if not non_null_types:
        return pa.int8()
    first, second = non_null_types[0], non_null_types[-1]
    families = _get_key_family(first), _get_key_family(second)
    if None in families:
        raise InputError(f"{error_prefix}: only numbers, text, bytes and times can be compared. Use a scalar column.")
    if families[0] != families[1]:
        hint = " Hive partition keys, such as g=1, are text." if "text" in families else ""
        raise InputError(f"{error_prefix}: one holds {families[0]} and the other {families[1]}. Convert one.{hint}")
    if is_number(first):
        number_type = _find_common_number_type(first, second)
        if number_type is None:
            raise InputError(f"{error_prefix}: no type holds both exactly. Convert one.")
        return number_type
    if classify_time_type(first):
        return first if get_tick_nanoseconds(first) == get_tick_nanoseconds(second) else _NANOSECONDS
    return pa.large_string() if is_text(first) else pa.large_binary()


def convert_to_key(column: pa.ChunkedArray, key_type: pa.DataType) -> pa.Array:
    """Convert `column` to `key_type`. NaN becomes null and -0.0 becomes 0.0, so that equal values have equal bytes."""
    chunks = [_convert_chunk(unwrap_array(chunk), key_type) for chunk in column.chunks]
    return pa.concat_arrays([pa.nulls(0, key_type), *chunks])


def _convert_chunk(column: pa.Array, key_type: pa.DataType) -> pa.Array:
    import pyarrow.compute as pc

    if column.null_count == len(column):
        return pa.nulls(len(column), key_type)
    is_valid = column.is_valid()
    if pa.types.is_floating(column.type):
        column = to_arrow(np.add(view_as_numpy(column), 0.0, dtype=np.float64))
        is_valid = pc.and_not(is_valid, pc.is_nan(column))
    elif pa.types.is_boolean(column.type) and key_type != column.type:
        column = column.cast(pa.uint8())
    elif classify_time_type(column.type):
        tick_ns = get_tick_nanoseconds(column.type)
        if not classify_time_type(key_type):
            ticks = to_arrow(view_as_numpy(column)).cast(pa.decimal128(19, 0))  # the digits of an int64
            column = pc.multiply(ticks, pa.scalar(tick_ns, pa.decimal128(14, 0)))  # those of a day in nanoseconds
        elif tick_ns == get_tick_nanoseconds(key_type):  # an index's `key_type` may have another unit
            column = to_arrow(view_as_numpy(column), key_type)
    column = _encode_wide_numbers(column) if key_type == _WIDE_NUMBER else column.cast(key_type)
    return pc.if_else(is_valid, column, pa.nulls(len(column), key_type))


def _encode_wide_numbers(column: pa.Array) -> pa.Array:
    """Encode each value as its nearest float64 and the residual, both as big-endian bits that sort by value."""
    values = view_as_numpy(column)
    nearest = values.astype(np.float64)
    residuals = np.zeros(len(values))
    if values.dtype.kind != "f" and values.itemsize == 8:
        low_bits = values & 0xFFFF_FFFF  # each half is exact as a float64, and so is each operation
        residuals = ((values - low_bits).astype(np.float64) - nearest) + low_bits
    bits = np.stack([nearest, residuals], axis=1).view(np.int64)
    return to_arrow((bits ^ ((bits >> 63) | np.iinfo(np.int64).min)).astype(">i8"), _WIDE_NUMBER)


def _get_key_family(arrow_type: pa.DataType) -> str | None:
    if is_number(arrow_type):
        return "numbers"
    if is_text(arrow_type):
        return "text"
    return "bytes" if is_binary(arrow_type) else classify_time_type(arrow_type)


def _find_common_number_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    arrow_types = first, second
    has_decimal = any(map(pa.types.is_decimal, arrow_types))
    has_uint64 = pa.uint64() in arrow_types
    if any(map(pa.types.is_floating, arrow_types)):
        if has_decimal:
            return None
        return _WIDE_NUMBER if has_uint64 or pa.int64() in arrow_types else pa.float64()
    if has_decimal or (has_uint64 and any(map(pa.types.is_signed_integer, arrow_types))):
        scale = max(getattr(arrow_type, "scale", 0) for arrow_type in arrow_types)
        precision = scale + max(
            arrow_type.precision - arrow_type.scale if pa.types.is_decimal(arrow_type) else _MAX_INTEGER_DIGITS
            for arrow_type in arrow_types
        )
        if precision > _MAX_DECIMAL256_DIGITS:
            return None
        return (pa.decimal128 if precision <= _MAX_DECIMAL128_DIGITS else pa.decimal256)(precision, scale)
    if first == second:
        return first
    return pa.uint64() if has_uint64 else pa.int64()
