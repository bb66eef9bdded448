"""Decimal columns as split floats, so that a difference is rounded only after the subtraction."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from netjoin.common.arrow_arrays import to_arrow
from netjoin.inputs.columns.numeric import get_numpy_dtype, view_as_numpy
from netjoin_workers.spaces.split_floats import SPLIT, cast_exactly

_PRECISION = 75  # a subtraction adds one digit, and decimal256 has 76
_MIN_INTEGER_DIGITS = 21  # fixes the scale for all but huge values, so that equal values split alike in any batch


def get_exact_dtype(arrow_type: pa.DataType) -> np.dtype[Any]:
    return SPLIT if pa.types.is_decimal(arrow_type) else get_numpy_dtype(arrow_type)


def read_numbers(array: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values of a numeric array in a type that casts to `dtype` without loss. Nulls are unspecified."""
    if dtype != SPLIT:
        return view_as_numpy(array)
    return _split_decimals(array) if pa.types.is_decimal(array.type) else cast_exactly(view_as_numpy(array), dtype)


def _split_decimals(array: pa.Array) -> NDArray[Any]:
    import pyarrow.compute as pc

    nearest = np.where(view_as_numpy(array.is_valid()), view_as_numpy(array), 0.0)
    integer_digits = max(len(str(int(np.abs(nearest).max(initial=0)))) + 1, _MIN_INTEGER_DIGITS)
    wide_type = pa.decimal256(_PRECISION, max(_PRECISION - integer_digits, 0))
    split = nearest.astype(SPLIT)
    split.imag = view_as_numpy(
        pc.subtract(array.cast(wide_type, safe=False), to_arrow(nearest).cast(wide_type, safe=False))
    )
    return split
